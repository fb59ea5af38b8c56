"""Read a table's cells as captions, files, times, counts and boxes."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from typing import Any, NamedTuple

from h3core.errors import DataError
from h3core.media.clip import Box

REFERENCE_KINDS = ("image", "video", "audio")


class ReferenceCell(NamedTuple):
    file: Any
    kind: str | None = None  # as the manifest states it
    sound: Any = None  # a file that replaces a video's track


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def plain_value(cell: Any) -> Any:
    """Convert a cell for JSON: dates and the like become text, and embedded files and empty cells become None."""
    if is_blank(cell):
        return None
    return json.loads(json.dumps(cell, default=lambda value: None if isinstance(value, bytes) else str(value)))


def read_captions(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and re.match(r'\s*\[\s*"', value):  # a JSON list in a CSV cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return (value.strip(),)
    captions = [caption for caption in (value if isinstance(value, list) else [value]) if not is_blank(caption)]
    if not all(isinstance(caption, str) for caption in captions):
        raise DataError(f"its caption must be text or a list of texts, not {value!r:.80}")
    return tuple(caption.strip() for caption in captions)


def read_references(value: Any) -> list[ReferenceCell]:
    """Read references from a list, a JSON list in a CSV cell, or names separated by `|` or line breaks."""
    if isinstance(value, str) and re.match(r'\s*\[\s*["{\]]', value):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise DataError(f"its references {value!r:.80} are no JSON list; write them as a.png|b.mp4") from None
    if isinstance(value, str):
        value = re.split(r"[|\n]", value)
    cells = value if isinstance(value, list) else [value]
    return [read_reference(cell) for cell in cells if not is_blank(cell)]


def read_reference(cell: Any) -> ReferenceCell:
    """Read a file name, musubi-tuner's `{type, path, audio_path}`, or DiffSynth-Studio's `{type, <that type>}`."""
    if not isinstance(cell, dict) or "bytes" in cell:  # a hub table embeds a file as {bytes, path}
        return ReferenceCell(cell)
    rest = {key: value for key, value in cell.items() if not is_blank(value)}
    kind = rest.pop("type", None)
    key = next((key for key in ("path", *REFERENCE_KINDS) if key in rest), None)
    file = rest.pop(key, None)
    sound = rest.pop("audio_path", None) or rest.pop("audio", None)
    if file is None or rest:
        raise DataError(f"its reference {cell!r:.120} must have a `path`, and besides only `type` and `audio_path`")
    return ReferenceCell(file, kind if kind in REFERENCE_KINDS else None, sound)


def plain_number(value: Any) -> str:
    """Write a number as plain text, also from full-width digits or a spreadsheet's `2.5E-01`."""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if type(value) is float or re.fullmatch(r"-?\d+([.,]\d+)?[eE][-+]?\d{1,2}", text):
        return f"{float(text.replace(',', '.')):f}".rstrip("0")
    return text


def read_seconds(value: Any, name: str) -> float | None:
    """Read seconds from 1.5, "1,5", "0:01.5" or "00:00:01,500"."""
    if value is None:
        return None
    text = plain_number(value)
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise DataError(f"its {name} {text!r} is ambiguous; write seconds with a decimal point and no separators")
    if not re.fullmatch(r"(\d+:){0,2}(\d+([.,]\d*)?|\.\d+)", text):
        raise DataError(f"its {name} {text!r} is no time; write seconds (1.5) or minutes and seconds (0:01.5)")
    return sum(float(part) * 60.0**power for power, part in enumerate(reversed(text.replace(",", ".").split(":"))))


def read_count(value: Any, name: str) -> int | None:
    if value is None:
        return None
    # Spreadsheets write 2.0 or 2,00. Three zeros could be a thousand.
    if not (match := re.fullmatch(r"0*([1-9]\d{0,5})([.,]0{0,2})?", plain_number(value))):
        raise DataError(f"its {name} {value!r} must be a whole number from 1 to 999999, without separators")
    return int(match[1])


def read_frame(value: Any, name: str) -> int | None:
    if value is None:
        return None
    text = f"{value:.2f}" if type(value) is float else plain_number(value).replace("\N{MINUS SIGN}", "-")
    if not (match := re.fullmatch(r"([-+]?\d{1,7})([.,]0{0,2})?", text)):
        raise DataError(f"its {name} {value!r} must be a whole number of frames, without separators")
    return int(match[1])


def read_yes_or_no(value: Any, name: str) -> bool | None:
    if value is None:
        return None
    answers = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0"), False)
    if (answer := answers.get(plain_number(value).lower().rstrip("."))) is None:
        raise DataError(f"its {name} {value!r:.80} must be true or false")
    return answer


def read_crop(value: Any) -> Box | None:
    if value is None:
        return None
    parts = re.split(r"[\s,;]+", str(value).strip("[]() "))
    if len(parts) == 4 and all(re.fullmatch(r"\d{1,9}(\.0*)?", part) for part in parts):
        left, top, width, height = (int(float(part)) for part in parts)
        if width and height:
            return left, top, width, height
    raise DataError(f"its crop {value!r} must be four whole numbers of pixels: left, top, width, height")
