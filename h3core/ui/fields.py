"""A caption as the fields of a form, and back."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

DESCRIPTION, SOUNDSCAPE, MUSIC = "integrated_multimodal_description", "overall_soundscape", "non_diegetic_music"
FORMAT = re.compile(rf"\s*{DESCRIPTION}:(.*){SOUNDSCAPE}:(.*){MUSIC}:(.*)", re.DOTALL)
LINE = re.compile(r"<d>\s*(?:\[(?P<language>[^\]]*)\])?(?P<words>(?:(?!</?d>).)*)</d>", re.DOTALL)
SENTENCE_END = re.compile(r"[.!?][\"”]?\s+|。")
ONLY_A_NAME = re.compile(r"(?!.*\b(says?|asks?|sings?|shouts?|whispers?)\b)[^\s(),:]+( [^\s(),:]+){0,2}")


def fields_of(caption: str) -> dict[str, Any]:
    """Take a caption apart. If putting it together again would change it, it has only its `raw` text."""
    parts = FORMAT.fullmatch(caption)
    body, soundscape, music = (part.strip() for part in parts.groups()) if parts else (caption, "", "")
    before, *rest = LINE.split(body)
    texts, lines = [before, *rest[2::3]], []
    for index, (language, words) in enumerate(zip(rest[::3], rest[1::3], strict=True)):
        start = max((end.end() for end in SENTENCE_END.finditer(texts[index])), default=0)
        texts[index], speaker = texts[index][:start], texts[index][start:]
        lines.append({"speaker": speaker.strip(), "language": (language or "").strip(), "words": words.strip()})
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
        if ONLY_A_NAME.fullmatch(speaker):
            speaker = f"{speaker} (S{names.index(name) + 1}) says:"
        parts += [speaker, f"<d>{f'[{language}] ' * bool(language)}{words}</d>"] * bool(words) + [line.get("after", "")]
    body = " ".join(filter(None, map(str.strip, parts)))
    soundscape, music = fields["soundscape"].strip(), fields["music"].strip()
    if not (soundscape or music):
        return body
    return f"{DESCRIPTION}: {body}\n\n{SOUNDSCAPE}: {soundscape or 'N/A'}\n\n{MUSIC}: {music or 'N/A'}"
