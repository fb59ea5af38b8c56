"""The notes on a clip's cuts and on its file, whatever its caption says."""

from __future__ import annotations

from collections.abc import Iterator

from h3core.data.sources.unused import some_of
from h3core.geometry import FPS
from h3core.prepare.cutting import Piece, lost_speech
from h3core.prepare.draft import Draft


def notes_on_cuts(draft: Draft, piece: Piece) -> Iterator[str]:
    start, end = piece.seconds()
    edges = [frame for frame in piece if 0 < frame < draft.footage.frames]
    if within := [frame for frame in edges if any(a < frame / FPS < b for a, b in draft.phrases)]:
        place = "within speech, perhaps in a word" if draft.forced_cuts & set(within) else "between two words"
        yield f"The clip is cut {place}, with no pause. Listen to its start and end."
    spans = {
        "Part of the clip is black. It is kept for its speech.": draft.shots.black,
        "The clip has a dissolve or a fade. It is kept for its speech.": draft.shots.transitions,
    }
    for note, own in spans.items():
        if any(min(end, b) - max(start, a) > 1.5 / FPS for a, b in own):
            yield note
    if any(min(end, b) - max(start, a) > 0.75 for a, b in draft.shots.drifts):
        yield "Its colours change a lot. If that is a dissolve or a wipe, shorten the clip or delete its row."
    if any(start < time < end for time in draft.shots.flashes):
        yield "It has a flash or a very short shot, which is not counted as a cut."


def notes_on_file(draft: Draft) -> Iterator[str]:
    if draft.bars and not draft.footage.crop:
        crop = f'"crop": {list(draft.bars)}'
        yield f"It has black bars, which the model would learn. Use --crop-bars, or add {crop} to the row."
    if lost := lost_speech(draft.phrases, draft.pieces, draft.footage.frames):
        times = some_of([f"{phrase.start:.1f} to {phrase.end:.1f} s" for phrase in lost])
        yield f"The file has speech that is in no clip, at {times}."
    if note := draft.footage.track_note:
        yield f"{note[0].upper()}{note[1:]}."
