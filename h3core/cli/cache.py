"""h3core cache"""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence

from h3core.data.cache import inventory
from h3core.data.cache.inventory import LATENT_KINDS, File
from h3core.data.cache.store import Cache
from h3core.data.conditions import Prompt
from h3core.data.scan.captions import BLANK
from h3core.engine.config import RunConfig, load_config
from h3core.engine.stages.base_clips import known_entries
from h3core.engine.stages.blueprint import make_blueprint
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
    used = {entry for config in configs for entry in entries_used_by(config)}
    spare = [file for file in files if file.kind in REMOVABLE and file.entry not in used]
    print(f"Not used by {', '.join(args.keep)}: {amount(spare)}.")
    if spare and not args.delete:
        print("Add --delete to remove them. Entries whose footage or encoders are gone cannot be made again.")
    elif spare:
        for file in spare:
            file.path.unlink(missing_ok=True)
        print("Removed them.")
    return 0


def entries_used_by(config: RunConfig) -> set[str]:
    scanned = scan_data(make_blueprint(config))
    keys = scanned.blueprint.shared.cache_keys
    used = {entry for item in scanned.items for entry in inventory.entries_of(item, keys)}
    blanks = [Prompt(BLANK, sources) for item in scanned.items for sources in item.variants()]
    used.update(
        entry
        for prompt in {*scanned.prompts, *scanned.optional_prompts, *blanks}
        for entry in inventory.entries_of_prompt(prompt, keys)
    )
    used.update(entry for trainer in scanned.blueprint.trainers for entry in known_entries(scanned.blueprint, trainer))
    used.update(entry for guide in scanned.guides for entry in keys.guide(guide) if entry)
    for item in scanned.items:  # files that a hub table embeds
        paths = [item.path, item.audio_path, item.mask and item.mask.path, item.inpaint_mask and item.inpaint_mask.path]
        paths += [part.path for guide in item.guides for part in (guide.video, guide.audio) if part]
        paths += [path for source in item.conditions for path in (source.path, source.audio_path)]
        used.update(f"media/{os.path.splitext(os.path.basename(path))[0]}" for path in paths if path)
    return used


def amount(files: Sequence[File]) -> str:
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
