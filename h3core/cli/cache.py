"""h3core cache"""

from __future__ import annotations

import argparse
import os
from collections.abc import Collection, Sequence
from contextlib import nullcontext

from h3core.data.cache import inventory
from h3core.data.cache.inventory import LATENT_KINDS, File
from h3core.data.cache.leases import live_leases
from h3core.data.cache.store import Cache
from h3core.engine.config import load_config
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.cache_use import entries_used_by
from h3core.engine.stages.data import scan_data
from h3core.errors import ConfigError

REMOVABLE = (*LATENT_KINDS, "media")  # the records are small, and some stand in for footage and encoders


def run(args: argparse.Namespace) -> int:
    if args.delete and not args.keep:
        raise ConfigError("--delete", "needs the configs whose entries stay: give each after --keep.")
    configs = [load_config(path) for path in args.keep]
    caches = [Cache(config.cache_dir) for config in configs]
    if args.cache_dir or not caches:
        caches.append(Cache(args.cache_dir))
    roots = sorted({os.path.realpath(cache.root) for cache in caches})
    if len(roots) > 1:
        raise ConfigError("--keep", f"these name different caches: {', '.join(roots)}. Take one cache at a time.")

    files = list(inventory.own_files(caches[0]))  # first, so that what another run adds meanwhile stays
    print(f"{caches[0].root}: {amount(files)}", *by_kind(files), *by_dataset(files), sep="\n", flush=True)
    if not configs:
        return 0
    used = {entry for config in configs for entry in entries_used_by(scan_data(make_blueprint(config)))}
    spare = [file for file in files if file.kind in REMOVABLE and file.entry not in used]
    print(f"Not used by {', '.join(args.keep)}: {amount(spare)}.")
    with caches[0].lock("leases") if args.delete and spare else nullcontext():
        for lease in live_leases(caches[0]):
            if leased := {file for file in spare if lease.covers(file.entry)}:
                print(f"The run in {lease.user} is using {amount(leased)} of those right now, so these stay.")
                spare = [file for file in spare if file not in leased]
        if spare and not args.delete:
            print("Add --delete to remove them. Entries whose footage or encoders are gone cannot be made again.")
        elif spare:
            for file in spare:
                file.path.unlink(missing_ok=True)
            print(f"Removed {amount(spare)}.")
    return 0


def amount(files: Collection[File]) -> str:
    size = sum(file.size for file in files)
    in_units = f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
    return f"{in_units} in {len(files):,} files"


def by_kind(files: Sequence[File]) -> list[str]:
    groups = {kind: [file for file in files if file.kind == kind] for kind in REMOVABLE}
    groups["records"] = [file for file in files if file.kind not in REMOVABLE]
    return table("By kind:", groups)


def by_dataset(files: Sequence[File]) -> list[str]:
    """An entry that two datasets share counts for both."""
    uses = inventory.entries_by_dataset(files)
    latents = {file.entry: file for file in files if file.kind in LATENT_KINDS}
    groups = {name: [latents[entry] for entry in entries & latents.keys()] for name, entries in sorted(uses.items())}
    groups["prompts, generated clips, and datasets not recorded"] = [
        latents[entry] for entry in set(latents).difference(*uses.values())
    ]
    return table("By dataset:", groups)


def table(title: str, groups: dict[str, list[File]]) -> list[str]:
    lines = [f"  {amount(files):>28}  {name}" for name, files in groups.items() if files]
    return [title, *lines] if lines else []
