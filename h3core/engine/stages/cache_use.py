"""Find the cache entries that a run reads, and keep them from removal while it runs."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from h3core.data.cache import inventory
from h3core.data.cache.leases import Lease, leasing
from h3core.data.conditions import Prompt
from h3core.data.scan.captions import BLANK
from h3core.engine.stages.base_clips import known_entries
from h3core.engine.stages.data import ScannedData


def entries_used_by(scanned: ScannedData) -> set[str]:
    """List all that the run may read. Some of it need not be in the cache, such as its optional prompts."""
    blueprint, keys = scanned.blueprint, scanned.blueprint.shared.cache_keys
    used = {entry for item in scanned.items for entry in inventory.entries_of(item, keys)}
    blanks = [Prompt(BLANK, sources) for item in scanned.items if not item.text_id for sources in item.variants()]
    prompts = {*scanned.prompts, *scanned.optional_prompts, *blanks}
    used.update(entry for prompt in prompts for entry in inventory.entries_of_prompt(prompt, keys))
    used.update(entry for trainer in blueprint.trainers for entry in known_entries(blueprint, trainer))
    used.update(entry for guide in scanned.guides for entry in keys.guide(guide) if entry)
    for item in scanned.items:  # files that a hub table embeds
        paths = [item.path, item.audio_path, item.mask and item.mask.path, item.inpaint_mask and item.inpaint_mask.path]
        paths += [part.path for guide in item.guides for part in (guide.video, guide.audio) if part]
        paths += [path for source in item.conditions for path in (source.path, source.audio_path)]
        used.update(f"media/{Path(path).stem}" for path in paths if path)
    return used


def keeping_entries(scanned: ScannedData) -> AbstractContextManager[None]:
    """Open a scope in which the run's entries cannot be removed. Open it before the cache is filled."""
    blueprint = scanned.blueprint
    if not blueprint.accelerator.is_local_main_process:
        return nullcontext()
    entries = entries_used_by(scanned)
    if blueprint.trains and any(trainer.total_step_needs().clips for trainer in blueprint.trainers):
        entries.add("generated")  # their names are not known before the base is loaded
    return leasing(blueprint.shared.cache, Lease(blueprint.config.output_dir, entries))
