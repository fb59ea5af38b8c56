"""The record of a bundle: a folder with a config and a cache that stands in for the footage and the encoders."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from h3core.config.interpolation import Place, is_prompt, map_values
from h3core.errors import DataError
from h3core.files import read_json, write_json

BUNDLE_FILE = "h3core-bundle.json"
BUNDLE_VERSION = 1
BUNDLE_CONFIG, BUNDLE_CACHE, BUNDLE_RUNS, BUNDLE_FILES = "run.yaml", "cache", "runs", "files"
COPY_AGAIN = "Copy the bundle again, all of it."


class Bundle(NamedTuple):
    encoders: dict[str, str]  # the fingerprints that the entries are named by
    base: str | None  # the transformer's fingerprint, if its weights were at hand
    hub_commits: dict[str, str]  # of the names on the hub
    sizes: dict[str, int]  # of the files that it cannot do without, by their paths in it

    def check_complete(self, folder: Path) -> None:
        """Refuse a copy that was cut short. The footage is not there to make up for it."""
        files = {folder / name: size for name, size in self.sizes.items()}
        if broken := [file for file, size in files.items() if not file.is_file() or file.stat().st_size != size]:
            raise DataError(
                f"{len(broken):,} file(s) of the bundle are missing or cut short, such as {broken[0]}. {COPY_AGAIN}"
            )


def read_bundle(folder: Path) -> Bundle | None:
    """Read the record of the bundle in `folder`. Return None if that is no bundle."""
    if not (path := folder / BUNDLE_FILE).is_file():
        return None
    try:
        record = read_json(path)
        if record["format_version"] > BUNDLE_VERSION:
            raise DataError(f"{path} was written by a newer h3core. Upgrade to use it.")
        return Bundle(dict(record["encoders"]), record.get("base"), dict(record["hub_commits"]), dict(record["sizes"]))
    except (TypeError, KeyError, ValueError):
        raise DataError(f"{path} is damaged. {COPY_AGAIN}") from None


def write_bundle(folder: Path, bundle: Bundle) -> None:
    write_json(folder / BUNDLE_FILE, {"format_version": BUNDLE_VERSION, **bundle._asdict()})


def in_its_bundle(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """If the config file `path` lies in a bundle, make its paths into the bundle start at that folder."""
    folder = Path(os.path.abspath(path)).parent

    def placed(value: Any, place: Place) -> Any:
        parts = value.split("/") if isinstance(value, str) and not is_prompt(place) else []
        is_inside = parts[:2] in ([".", name] for name in (BUNDLE_CACHE, BUNDLE_RUNS, BUNDLE_FILES))
        return str(folder.joinpath(*parts[1:])) if is_inside else value

    return map_values(values, placed) if (folder / BUNDLE_FILE).is_file() else values
