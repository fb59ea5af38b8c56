"""What a bundled run remembers of the machine that it came from, so that it opens there again."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from h3core.config.interpolation import map_values
from h3core.files import is_absolute, read_json, write_json

HOME_FILE = "home.json"
HOME_VERSION = 1
TRANSFORMER_KEYS = ("pretrained_model_name_or_path", "revision", "transformer_path")
ENCODER_KEYS = ("text_encoder_path", "vae_path", "audio_vae_path")
WEIGHT_KEYS = (*TRANSFORMER_KEYS, *ENCODER_KEYS)


class Home(NamedTuple):
    settings: Mapping[str, Any]  # the weights' keys and `cache_dir`, as they were
    files: Mapping[str, str]  # the original path of each file that the bundle has a copy of, by its place there
    moved: Mapping[str, str]  # the paths that had changed at home since the checkpoint, by their earlier forms

    def original_path(self, value: Any) -> Any:
        """Replace the path of a bundle's copy, or one that has moved, with the path at home. Other values stay."""
        if not isinstance(value, str):
            return value
        path = value.replace("\\", "/")
        originals = (original for place, original in self.files.items() if path.endswith(f"/{place}"))
        return next(originals, self.moved.get(value, value))

    def restore(self, values: dict[str, Any]) -> dict[str, Any]:
        """Point a run's config to the files at home, if those are here or its own are not."""
        values = map_values(values, lambda value, _: self.original_path(value) if is_gone(value) else value)
        there, here = ([str(side.get(key)) for key in WEIGHT_KEYS] for side in (self.settings, values))
        is_home = any(map(is_absolute, there)) and not any(map(is_gone, there))
        keys = list(WEIGHT_KEYS) if is_home or any(map(is_gone, here)) else []
        keys += ["cache_dir"] * (is_gone(values.get("cache_dir")) and not is_gone(self.settings.get("cache_dir")))
        return values | {key: self.settings[key] for key in keys if key in self.settings}


def is_gone(value: Any) -> bool:
    return isinstance(value, str) and is_absolute(value) and not os.path.exists(value)


def read_home(folder: Path) -> Home:
    """Read the record of the run in `folder`. It is empty for a run that was never bundled."""
    try:
        record = read_json(folder / HOME_FILE)
        return Home(dict(record["settings"]), dict(record["files"]), dict(record["moved"]))
    except (OSError, TypeError, KeyError, ValueError):
        return Home({}, {}, {})


def write_home(folder: Path, home: Home) -> None:
    write_json(folder / HOME_FILE, {"format_version": HOME_VERSION, **home._asdict()})
