"""Scan the trainers' data, and encode what the cache lacks."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from h3core.config.schema import under
from h3core.data.cache.bundled import Bundle
from h3core.data.conditions import Prompt
from h3core.data.encoders.fill import fill_cache
from h3core.data.items import GuideItem, Item
from h3core.data.scan.captions import BLANK
from h3core.engine.stages.blueprint import Blueprint
from h3core.errors import DataError
from h3core.evaluation.leak import leak_prompts


@dataclass(frozen=True)
class ScannedData:
    """All that the run will read from the cache. Each trainer now has its `survey` and its `requests`."""

    blueprint: Blueprint
    items: list[Item]
    prompts: list[Prompt]  # besides the items' captions
    optional_prompts: list[Prompt] = field(default_factory=list)  # encoded only if the text encoder runs anyway

    @property
    def guides(self) -> list[GuideItem]:
        """Those of the validation prompts."""
        return [
            guide for trainer in self.blueprint.trainers for request in trainer.requests for guide in request.guides
        ]


@dataclass(frozen=True)
class EncodedData:
    """A run whose data is all in the cache."""

    blueprint: Blueprint


def scan_data(blueprint: Blueprint) -> ScannedData:
    """Read the datasets that are needed, and the validation prompts' files. No weights are involved."""
    items: list[Item] = []
    prompts: list[Prompt] = []
    optional: list[Prompt] = []
    for runner in blueprint.runners:
        trainer = runner.trainer
        with under(f"trainers.{trainer.index}"):
            runner.scan_files(blueprint.trains or blueprint.measures_with_data(trainer))
        own = [*trainer.survey.train, *trainer.survey.held_out]
        items += own + [item for request in trainer.requests for item in request.items]
        prompts += map(Prompt, trainer.prompts_to_encode())
        prompts += [request.prompt for request in trainer.requests]
        if trainer.validates_guided:
            prompts += [Prompt(BLANK, request.conditions) for request in trainer.requests]
        if trainer.uses_blank:
            variants = (variant for item in own for variant in item.variants().items())
            prompts += [Prompt(BLANK, sources) for sources, share in variants if share]
        if blueprint.trains:
            prompts += trainer.total_step_needs().all_prompts()
        else:
            prompts += [own for part in runner.components if part.in_sampling for own in part.needs.all_prompts()]
    for trainer in blueprint.trainers if blueprint.measures else ():
        probes = leak_prompts(trainer, blueprint.trainers)
        if probes:
            needed = prompts if trainer.cfg.health_prompts else optional
            needed += map(Prompt, [BLANK, *probes])
    return ScannedData(blueprint, items, prompts, optional)


def check_bundle(scanned: ScannedData, bundle: Bundle) -> None:
    """Refuse a bundle that lacks what only the footage could give."""
    keys = scanned.blueprint.shared.cache_keys
    bundle.check_complete(keys.cache.bundle_folder)
    for item in scanned.items:
        if item.path and not os.path.exists(item.path) and keys.video(item) not in keys.cache:
            size = f"{item.cut.height}x{item.cut.width}x{item.cut.num_frames}"
            fix = "Change the settings back, or bundle the run again where the footage is."
            raise DataError(f"The bundle does not have {item.file} at {size}. {fix}")


def encode_data(scanned: ScannedData) -> EncodedData:
    blueprint = scanned.blueprint
    keys = blueprint.shared.cache_keys
    if keys.cache.bundle:
        check_bundle(scanned, keys.cache.bundle)
    optional, guides = scanned.optional_prompts, scanned.guides
    fill_cache(scanned.items, scanned.prompts, keys, blueprint.device, blueprint.dtype, optional, guides)
    return EncodedData(blueprint)
