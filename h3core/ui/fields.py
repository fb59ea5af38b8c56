"""A caption as the fields of a form, and back."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from h3core.data.scan.captions import DESCRIPTION, MUSIC, SOUNDSCAPE, SPOKEN_LINE, in_h3_format

FORMAT = re.compile(rf"\s*{DESCRIPTION}:(.*){SOUNDSCAPE}:(.*){MUSIC}:(.*)", re.DOTALL)
LINE = re.compile(SPOKEN_LINE, re.DOTALL)
SENTENCE_END = re.compile(r"(?<!\b[DM]r)(?<!\bMrs)(?<!\bMs)[.!?][\"”]?\s+|。")
FIELD_NAME = re.compile(rf"((?:{DESCRIPTION}|{SOUNDSCAPE}|{MUSIC}):|</?d>)")
SAYS = re.compile(r",?( and| who| then)?( ?\(S\d+\))?( \w+s)?[:,]?$")
ONLY_A_NAME = re.compile(r"(?!.*\b(says?|asks?|sings?|shouts?|whispers?)\b)[^\s(),:]+( [^\s(),:]+){0,4}")


def fields_of(caption: str) -> dict[str, Any]:
    """Take a caption apart. If putting it together again would change it, it has only its `raw` text."""
    parts = FORMAT.fullmatch(caption)
    body, soundscape, music = (part.strip() for part in parts.groups()) if parts else (caption, "", "")
    before, *rest = LINE.split(body)
    texts, lines = [before, *rest[2::3]], []
    for index, (language, words) in enumerate(zip(rest[::3], rest[1::3], strict=True)):
        start = max((end.end() for end in SENTENCE_END.finditer(texts[index])), default=0)
        texts[index], speaker = texts[index][:start], texts[index][start:]
        lines.append(
            {"speaker": " ".join(speaker.split()), "language": (language or "").strip(), "words": words.strip()}
        )
    lines = [line | {"after": text.strip()} for line, text in zip(lines, texts[1:], strict=True)]
    fields = {"description": texts[0].strip(), "lines": lines, "soundscape": soundscape, "music": music}
    is_whole = caption_from(fields).split() == caption.split() and (parts or DESCRIPTION not in caption)
    return {"raw": caption, "is_raw": not is_whole} | fields


def caption_from(fields: Mapping[str, Any]) -> str:
    """Put a caption together. With a soundscape or music it gets H3's format, and otherwise it stays plain."""
    if fields.get("is_raw"):
        return str(fields["raw"]).strip()
    parts, names = [fields["description"]], list[str]()
    for line in fields["lines"]:
        speaker, language, words = (line[key].strip() for key in ("speaker", "language", "words"))
        name = speaker.partition("(S")[0].strip().casefold()
        names += [name] * (name not in names)
        if not words:  # the speech is removed, but not what its sentence says of the picture
            rest = SAYS.sub("", speaker)
            parts += [f"{rest}."] * (len(rest.split()) > 3) + [line.get("after", "")]
            continue
        if ONLY_A_NAME.fullmatch(speaker):
            speaker = f"{speaker} (S{names.index(name) + 1}) says:"
        parts[-1] = re.sub(r"(?<=\w)\s*\Z", ".", parts[-1])  # or it would be read back as a part of the speaker
        parts += [speaker, f"<d>{f'[{language}] ' * bool(language)}{words}</d>", line.get("after", "")]
    body = " ".join(filter(None, map(str.strip, parts)))
    soundscape, music = fields["soundscape"].strip(), fields["music"].strip()
    if not (soundscape or music):
        return body
    return in_h3_format(body, soundscape or "N/A", music or "N/A")


def replaced(caption: str, old: str, new: str) -> str:
    """Replace a text, but not within the names and tags of H3's format, unless it has one of those whole."""
    if FIELD_NAME.search(old):
        return caption.replace(old, new)
    return "".join(
        part if index % 2 else part.replace(old, new) for index, part in enumerate(FIELD_NAME.split(caption))
    )
