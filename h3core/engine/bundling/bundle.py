"""Write a bundle."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from h3core.config.text import parse_yaml, to_yaml
from h3core.custom_modules.parallel.processes import Processes
from h3core.data.cache.bundled import BUNDLE_CACHE, BUNDLE_CONFIG, BUNDLE_FILES, BUNDLE_RUNS, Bundle, write_bundle
from h3core.data.cache.inventory import LATENT_KINDS
from h3core.data.cache.store import Cache
from h3core.device import own_randomness
from h3core.engine.bundling.run_files import NamedFiles, copy_run
from h3core.engine.bundling.weights import base_fingerprint, portable_weights
from h3core.engine.config import TRAINERS, ConfigSource, RunConfig, load_config
from h3core.engine.output.commits import using_recorded_commits
from h3core.engine.output.folder import config_text
from h3core.engine.output.home import WEIGHT_KEYS, Home, read_home, write_home
from h3core.engine.output.provenance import check_changes, check_same_base
from h3core.engine.output.resuming import checkpoint_to_resume
from h3core.engine.output.settings import moved_paths
from h3core.engine.stages.blueprint import Blueprint, make_blueprint
from h3core.engine.stages.cache_use import entries_used_by, keeping_entries
from h3core.engine.stages.data import encode_data, scan_data
from h3core.errors import ConfigError
from h3core.files import NO_DATA, atomic, copy_file, write_text
from h3core.reporting.console import progress
from h3core.weights.commits import chosen_commits

logger = logging.getLogger(__name__)

HEADER = """# Written by `h3core bundle`. To train: h3core train --config THIS_FOLDER/run.yaml
# Paths that start with ./ lie in this folder. The datasets' paths only name the data in ./cache, so leave them.
"""


class NotingCache(Cache):
    """A cache that notes the records which stand in for the footage, as a scan asks for them."""

    def __init__(self, folder: str | None) -> None:
        super().__init__(folder)
        self.records: set[Path] = set()

    def path(self, entry: str, suffix: str = ".parquet") -> Path:
        if entry.startswith(("listings/", "prompts/")):
            self.records.add(super().path(entry, suffix))
        return super().path(entry, suffix)

    def memoised(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        if kind == "items" and key[0] == "sharpest":
            self.records.add(self.record_path(kind, key))
        return super().memoised(kind, key, compute)


def bundle(config: ConfigSource, destination: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Path:
    """Write a new folder from which another machine can train the run, and return the path of its `run.yaml`.

    That machine needs neither the footage nor the text encoder. Whatever the cache lacks is encoded first.
    """
    run, folder = load_config(config, overrides), Path(destination).absolute()
    if folder.is_file() or (folder.is_dir() and (any(folder.iterdir()) or folder.samefile("."))):
        raise ConfigError("", f"{folder} exists already. Choose a new folder for the bundle.")
    if folder.resolve().is_relative_to(Path(run.output_dir).resolve()):
        raise ConfigError("", f"{folder} is inside output_dir, which is copied into it. Choose another folder.")
    cache = NotingCache(run.cache_dir)
    with using_recorded_commits(run, Path(run.output_dir)):
        blueprint = make_blueprint(run, cache=cache)
        scanned, base = scan_data(blueprint), base_fingerprint(blueprint)
        if checkpoint := checkpoint_to_resume(run, Processes()):
            check_changes(blueprint, checkpoint)
            if base:
                check_same_base(run, base, checkpoint)
        with own_randomness(blueprint.device), keeping_entries(scanned), atomic(folder) as partial:
            encode_data(scanned)
            entries = (entry for entry in entries_used_by(scanned) if entry.startswith(LATENT_KINDS))
            sizes = copy_cache([*map(cache.path, entries), *cache.records], cache, partial)
            weights, notes = portable_weights(blueprint)
            write_bundle(partial, Bundle(blueprint.shared.cache_keys.fingerprints(), base, chosen_commits(), sizes))

            place = f"{BUNDLE_RUNS}/{Path(run.output_dir).name}"
            changes = weights | {"output_dir": f"./{place}", "cache_dir": f"./{BUNDLE_CACHE}"}
            changes["resume_from_checkpoint"] = None
            if checkpoint and checkpoint.folder.is_relative_to(run.output_dir):
                copy_run(run, checkpoint, partial / place)
            elif checkpoint:
                copy_run(run, checkpoint, partial / BUNDLE_FILES / "start")
                changes["resume_from_checkpoint"] = f"./{BUNDLE_FILES}/start/checkpoints/step-{checkpoint.step}"
            moved = moved_paths(run, checkpoint.state) if checkpoint else {}
            write_config(run, changes, moved, partial, partial / place)
            if folder.is_dir():
                folder.rmdir()  # it is empty, and Windows renames nothing onto a folder
    for note in (*notes, *notes_on(blueprint)):
        logger.info("%s", note)
    return folder / BUNDLE_CONFIG


def copy_cache(files: Sequence[Path], cache: Cache, bundle: Path) -> dict[str, int]:
    """Copy those of the files that exist, and return their sizes by their paths in the bundle."""
    sizes, root = {}, Cache(str(bundle / BUNDLE_CACHE)).root
    with progress("Copying the cache", len(files), transient=True) as bar:
        bar.iterable = sorted(files)
        for file in filter(Path.is_file, bar):
            copy_file(file, copy := root / file.relative_to(cache.root))
            if file.suffix == ".parquet":  # the records may be written again
                sizes[copy.relative_to(bundle).as_posix()] = copy.stat().st_size
    (bundle / NO_DATA).touch()  # in case that it lies in a dataset's folder
    return sizes


def write_config(
    run: RunConfig, changes: dict[str, Any], moved: dict[str, str], bundle: Path, run_folder: Path
) -> None:
    """Write the bundle's config, and the record of its home: for its run, and for any other that is trained from it."""
    values, files = parse_yaml(config_text(run)) | changes, NamedFiles(bundle)
    files.take_all(values)
    for trainer in (trainer for trainer in values["trainers"] if trainer["trainer_name"] == "overfit"):
        trainer["manifest_path"] = None  # the caption has just been checked against it
    write_text(bundle / BUNDLE_CONFIG, HEADER + to_yaml(values))

    earlier = read_home(Path(run.output_dir))  # of a run that has been bundled before
    originals = {**earlier.files, **{place: earlier.original_path(path) for place, path in files.originals.items()}}
    home = Home({key: getattr(run, key) for key in (*WEIGHT_KEYS, "cache_dir")}, originals, {**earlier.moved, **moved})
    for folder in (bundle, run_folder):
        write_home(folder, home)


def notes_on(blueprint: Blueprint) -> list[str]:
    """Name what else the other machine needs, and the settings that were chosen for this one."""
    notes, memory = [], blueprint.config.memory
    for trainer in blueprint.trainers:
        if trainer.cfg.trainer_name not in TRAINERS:
            data = "" if trainer.uses_cache else ", and the data that it reads by itself"
            notes.append(f"The other machine needs the code of {trainer.cfg.trainer_name} too{data}.")
    for key in (key for key in ("budget_gib", "host_budget_gib") if getattr(memory, key)):
        notes.append(f"memory.{key} is {getattr(memory, key):g}. On a larger machine, add memory.{key}=null.")
    return notes
