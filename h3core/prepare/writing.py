"""Write a file's rows: each clip's caption, and notes on whatever `prepare` cannot know."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from h3core.data.triggers import NO_TRIGGER_WORD, PLACEHOLDER, fill_in, words_shown
from h3core.geometry import FPS, Geometry
from h3core.prepare import alignment, answers, captions, describing, dialogue
from h3core.prepare.alignment import ALIKE, Share, words_of
from h3core.prepare.captions import BLACK_SCREEN, Shot
from h3core.prepare.cutting import Piece
from h3core.prepare.describing import Describer
from h3core.prepare.draft import Draft
from h3core.prepare.notes import notes_on_cuts, notes_on_file
from h3core.prepare.own_captions import OwnCaption
from h3core.prepare.rows import Row
from h3core.prepare.sounds import SILENT, shortened
from h3core.prepare.speech import language_name
from h3core.prepare.subtitles import SECOND, Turn

NEAR = 0.3  # seconds within which a time in the user's caption means a cut that was found


@dataclass
class Version:
    """One of the user's captions of a file, with the words that each clip gets of each of its lines."""

    text: str
    own: OwnCaption
    said: list[dict[int, str]] = field(default_factory=list)
    guesses: list[bool] = field(default_factory=list)
    unplaced: str = ""

    def turns(self, index: int) -> list[Turn]:
        """Say who speaks in a clip, if this is a transcript. Other lines stand within the description."""
        lines = ((self.own.lines[place], words) for place, words in self.said[index].items())
        spoken = [
            (line.speaker, words + " " * line.words.endswith(" ")) for line, words in lines if line.speaker is not None
        ]
        return dialogue.turns_of([speaker for speaker, _ in spoken], [words for _, words in spoken])


class Writer:
    def __init__(self, draft: Draft, describer: Callable[[], Describer]) -> None:
        self.draft, self.footage, self.options, self.describer = draft, draft.footage, draft.options, describer
        self.words = draft.options.words
        self.said = list(map(dialogue.by_whisper, draft.sounds))
        if self.footage.cues:
            subtitled = dialogue.Subtitled(self.footage.cues, draft.phrases)
            self.said = subtitled.said([piece.seconds() for piece in draft.pieces], draft.sounds)
        # Even words that are too doubtful for a caption can confirm the user's.
        guesses = (words_of(sound.heard.guess) for sound in draft.sounds)
        self.heard = [said.words or guess for said, guess in zip(self.said, guesses, strict=True)]
        self.versions = [self.version(text) for text in self.footage.captions or ("",)]

    def version(self, text: str) -> Version:
        draft, heard = self.draft, [word for words in self.heard for word in words]
        is_unclear = bool(draft.phrases) and not any(said.turns for said in self.said)
        filled = fill_in(text, self.footage.subject) if self.footage.subject else text
        may_be_said = is_unclear or self.footage.picture is None
        own = OwnCaption.of(filled, heard, self.words, may_be_said, is_said=text in draft.spoken_captions)
        written = [(place, word) for place, line in enumerate(own.lines) for word in words_of(line.words)]
        shares = [Share(0, len(written))]
        if len(draft.pieces) > 1:
            times = [piece.seconds() for piece in draft.pieces]
            voiced = [dialogue.voiced_seconds(*own, draft.phrases) for own in times]
            shared = [(start, end) for (_, end), (start, _) in itertools.pairwise(times)]
            overlaps = [False, *(a < b and dialogue.voiced_seconds(a, b, draft.phrases) > 0.1 for a, b in shared)]
            shares = alignment.share_out([word for _, word in written], self.heard, voiced, overlaps)
        version = Version(text, own, guesses=[share.is_guess for share in shares])
        for share in shares:
            said: dict[int, str] = defaultdict(str)
            for place, word in written[share.start : share.end]:
                said[place] += word
            version.said.append({place: words.strip() for place, words in said.items()})
        placed = {place for share in shares for place in range(share.start, share.end)}
        version.unplaced = "".join(word for place, (_, word) in enumerate(written) if place not in placed).strip()
        return version

    def rows(self) -> Iterator[Row]:
        """Yield each clip's row without its file, and with its `notes`."""
        footage, on_file = self.footage, list(notes_on_file(self.draft))
        for index, piece in enumerate(self.draft.pieces):
            notes: list[str] = []
            texts = [self.caption(index, version, notes) for version in self.versions]
            start, end = piece.seconds()
            row: Row = {"start": start, "end": end} if footage.seconds else {}
            frames = piece.end - piece.start
            if footage.picture is None and (Geometry().longest_fit(frames) != frames or end > footage.seconds + 0.01):
                row |= {"end": min(end, math.ceil(footage.seconds * 1000) / 1000), "pad_sound": True}
            row |= {"audio_track": footage.track} if footage.track else {}
            row |= {"crop": list(footage.crop)} if footage.crop else {}
            notes = list(dict.fromkeys([*notes, *notes_on_cuts(self.draft, piece), *on_file]))
            yield row | {"caption": texts[0] if len(texts) == 1 else texts, "notes": notes}

    def caption(self, index: int, version: Version, notes: list[str]) -> str:
        """Write one clip's caption, and add to its `notes`."""
        own, sound, lines = version.own, self.draft.sounds[index], version.said[index]
        is_whole = len(self.draft.pieces) == 1
        notes += [*own.notes, *self.notes_on_words(index, version)]
        if not self.words and PLACEHOLDER.search(version.text):
            notes.append(f"Your caption has [trigger], {NO_TRIGGER_WORD}.")
        if not is_whole and (late := [s for s in own.shots({}, "") if s.start >= self.footage.seconds]):
            notes.append(f"This shot of your caption starts after the file's end: “{shortened(late[0].description)}”.")
        if is_whole and own.has_format:
            if self.said[index].turns and not lines:
                notes.append(f"Your caption is used as it is, without dialogue. {sound.what_was_heard()}")
            return version.text

        subject = self.subject(version.text, notes)
        in_text = {place: words for place, words in lines.items() if own.lines[place].speaker is None}
        turns = version.turns(index) if lines else self.said[index].turns
        needs_language = bool(turns) or any(not own.lines[place].language for place in in_text)
        language = self.language(index, notes) if needs_language else ""
        speech = None
        if turns:
            in_file = [line.speaker for line in own.lines] if lines else [t.speaker for s in self.said for t in s.turns]
            named = [name for name in in_file if name and name != SECOND]
            speech = Shot(sound.speech_start or 0.0, captions.speech_of(turns, language, subject, self.words, named))
            if len({turn.speaker for turn in turns}) > 1:
                notes.append("Several people speak. Check who says what.")
        shots, opens_file = self.shots(self.draft.pieces[index], own, in_text, language, subject, notes)
        has_words = bool(turns or lines)
        if not own.soundscape:
            notes += sound.soundscape_notes(has_words)
        style = None if own.has_style and opens_file else own.style or self.options.style
        soundscape = own.soundscape or sound.soundscape(has_words)
        return captions.compose(shots, speech, soundscape, own.music or SILENT, style, subject, self.words)

    def subject(self, text: str, notes: list[str]) -> str | None:
        """Find the file's subject: that of its folder, or else the only one that the user's caption names."""
        named = words_shown(fill_in(text, self.footage.subject or ""), self.words)
        if len(self.words) < 2 or (self.footage.subject and named in ([], [self.footage.subject])):
            return self.footage.subject
        if not named:
            fix = "Put the file into a folder named like its subject, or write the word into the caption."
            notes.append(f"Neither its folder nor its caption names one of {', '.join(self.words)}. {fix}")
        elif self.footage.subject and self.footage.subject not in named:
            notes.append(f"Its folder is that of {self.footage.subject}, but your caption names only {named[0]}.")
        elif len(named) > 1 and any(said.turns for said in self.said) and "<d>" not in text:
            notes.append("Your caption names several subjects. Check who speaks.")
        return self.footage.subject if self.footage.subject in named else named[0] if len(named) == 1 else None

    def language(self, index: int, notes: list[str]) -> str:
        if self.options.language:
            return language_name(self.options.language)
        languages = Counter(sound.heard.language for sound in self.draft.sounds if sound.heard.language)
        usual = next((name for name, _ in languages.most_common(1)), None)
        if not (language := self.footage.language or self.draft.sounds[index].heard.language or usual):
            notes.append("The language was not recognised, so English is a guess. Set it with --language.")
        return language or "English"

    def shots(
        self, piece: Piece, own: OwnCaption, said: dict[int, str], language: str, subject: str | None, notes: list[str]
    ) -> tuple[list[Shot], bool]:
        """Describe a clip's shots, and say whether they start with the opening words of the user's caption."""
        start, end = piece.seconds()
        if len(self.draft.pieces) == 1 and re.search(r"\w", whole := own.text(said, language)):
            return [Shot(0.0, re.sub(r"^\[Shot 1\]\s*", "", whole), True)], True
        spoken, silent = own.shots(said, language), own.shots({}, language)
        changes = self.draft.changes
        edges = [frame for frame in changes if piece.start < frame < piece.end - 1 and frame + 1 not in changes]
        for shot in spoken[1:]:
            if start < shot.start < end and all(abs(shot.start - f / FPS) > NEAR for f in (*piece, *edges)):
                edges.append(round(shot.start * FPS))
        shots, places = [], list[int]()
        for part in itertools.starmap(Piece, itertools.pairwise([piece.start, *sorted(edges), piece.end])):
            place = max(place for place, shot in enumerate(spoken) if shot.start <= sum(part.seconds()) / 2)
            text = (silent if place in places else spoken)[place].description
            is_own = bool(re.search(r"\w", text))
            shots.append(
                Shot((part.start - piece.start) / FPS, text if is_own else self.describe(part, subject, notes), is_own)
            )
            places.append(place)
        for place, (shot, without) in enumerate(zip(spoken, silent, strict=True)):
            if place not in places and shot != without:  # it has words that run on into this clip
                shots[-1] = shots[-1]._replace(
                    description=f"{captions.sentence(shots[-1].description)} {shot.description}"
                )
        return shots, places[0] == 0 and shots[0].is_own

    def describe(self, part: Piece, subject: str | None, notes: list[str]) -> str:
        options, footage, (start, end) = self.options, self.footage, part.seconds()
        if footage.picture is None or any(a <= (start + end) / 2 < b for a, b in self.draft.shots.black):
            return BLACK_SCREEN

        def ask() -> str:
            images = footage.images(start, end, describing.IMAGES, describing.LONGEST_SIDE)
            return self.describer().describe(images, subject)

        text = ""
        if options.describe_model:
            key = ("description", footage.content, footage.crop, options.describe_model, subject, part)
            text, doubts = answers.checked(self.draft.memory.once(key, ask), subject)
            notes += doubts
        return text or (f"a shot of {subject}" if subject else "a single shot")

    def notes_on_words(self, index: int, version: Version) -> Iterator[str]:
        sound, said = self.draft.sounds[index], self.said[index]
        written = [word for words in version.said[index].values() for word in words_of(words)]
        if version.unplaced:
            yield f"These words of your caption were not heard, and are in no clip: “{shortened(version.unplaced)}”."
        if not written:
            yield from said.notes
            if said.turns and version.own.lines:
                yield "Your caption has no words for this clip, so they come from what was heard."
            return
        if version.guesses[index]:
            yield "It is a guess which of your words are said in this clip. Check them."
        if not sound.is_audible:
            yield "Your caption has dialogue, but the clip has no sound."
            return
        was_written, was_heard = alignment.shares_matched(self.heard[index], written)
        is_more = said.turns and (1 - was_written) * len(self.heard[index]) > 2 + (1 - was_heard) * len(written)
        if was_heard < ALIKE and version.text in self.draft.spoken_captions:
            yield f"Your caption fits the sound, so it is used as the dialogue. {sound.what_was_heard()}"
        elif was_heard < ALIKE or is_more or alignment.unheard(self.heard[index], written):
            heard = f"The subtitles say “{shortened(''.join(said.words).strip())}”." if self.footage.cues else ""
            yield f"Your words are used, but could not be confirmed. {heard or sound.what_was_heard()}"
