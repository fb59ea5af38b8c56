"""h3core check: list the data as it will be trained, and check the config."""

from __future__ import annotations

import argparse
import json
import logging
from collections import Counter
from pathlib import Path
from typing import Any

from h3core.config.schema import under
from h3core.data.cache.store import Cache
from h3core.data.items import Item
from h3core.data.scan import review
from h3core.data.scan.preview import write_previews
from h3core.data.scan.prompts import inspect_prompts
from h3core.data.scan.survey import Survey, survey
from h3core.engine.base_model import open_base, peek_transformer
from h3core.engine.config import load_config, trainer_class
from h3core.engine.stages.blueprint import Blueprint, check_trainers_processors, make_blueprint
from h3core.engine.stages.measuring import check_likeness
from h3core.errors import ConfigError
from h3core.geometry import Geometry
from h3core.weights import side_models

logger = logging.getLogger(__name__)

KEYS = ("file", "status", "reason", "caption", "num_frames", "height", "width", "has_audio")


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    model = open_base(config, dimensions_only=True)
    peek_transformer(config, model, required=False)
    geometry, cache, surveys = model.geometry, Cache(config.cache_dir), []
    blueprint, problem = None, None  # the data is listed even if the run cannot be built
    try:
        blueprint = make_blueprint(config, model=model)
    except ConfigError as error:
        problem = error
    for index, trainer in enumerate(config.trainers):
        cls = trainer_class(trainer.trainer_name)
        if cls.uses_cache:
            with under(f"trainers.{index}"):
                trainer.check_against(geometry)
                found = survey(trainer, geometry, cache, cls.uses_columns, most_names=3 if args.summary else None)
                found = cls.usable_data(trainer, found)
            try:
                found = blueprint.runners[index].selected(found) if blueprint and found.train else found
            except ConfigError as error:
                problem = problem or error.under(f"trainers.{index}")
            surveys.append((trainer, found))
    if args.json:
        print(json.dumps({"items": [row for _, found in surveys for row in json_rows(found)]}))
    else:
        for trainer, found in surveys:
            lines = [] if args.summary else [*listing(found), ""]
            print(f"{trainer.name}: {trainer.dataset_name}", *lines, *totals(found, geometry), "", sep="\n", flush=True)
    if args.preview:
        items = [item for _, found in surveys for item in (*found.train, *found.held_out)]
        logger.info("Wrote %d previews to %s.", len(write_previews(items, geometry, Path(args.preview))), args.preview)
    for trainer, found in surveys:
        found.require_usable(trainer)
    if problem and not problem.key.endswith("path"):  # of weights, which may yet be fetched
        raise problem
    if blueprint:
        check_config(blueprint, cache)
    else:
        logger.warning("%s\nThe adapters, processors and trainers cannot be checked without that file.", problem)
    return 0


def check_config(blueprint: Blueprint, cache: Cache) -> None:
    """Give the remaining errors and warnings about the config that `train` gives."""
    check_trainers_processors(blueprint)
    for trainer in blueprint.trainers:
        check_likeness(trainer)
        geometry = trainer.cfg.reference_geometry(blueprint.model.geometry)
        try:
            with under(f"trainers.{trainer.index}"):
                inspect_prompts(trainer.cfg.validation_prompts, trainer.validation_shape(), geometry, cache)
                if trainer.cfg.likeness_model:
                    side_models.look_up(trainer.cfg.likeness_model, "likeness_model")
        except ConfigError as error:
            logger.warning("%s `h3core train` will stop with this error.", error)


def json_rows(found: Survey) -> list[dict[str, Any]]:
    rows: list[tuple[Any, ...]] = [
        (item.file, "ok", note, item.captions[0], item.cut.num_frames, item.cut.height, item.cut.width, item.has_audio)
        for items, note in ((found.train, None), (found.held_out, "held out"))
        for item in items
    ]
    rows += [(file, "skipped", reason, None, None, None, None, False) for file, reason in found.skipped]
    return [dict(zip(KEYS, row, strict=True)) for row in rows]


def listing(found: Survey) -> list[str]:
    lines = [describe(item, "ok") for item in found.train] + [describe(item, "held out") for item in found.held_out]
    lines += [f"  skipped   {file}: {reason}" for file, reason in found.skipped]
    return lines + [f"  in part   {use}" for use in review.used_in_part([*found.train, *found.held_out])]


def describe(item: Item, status: str) -> str:
    cut = item.cut
    if item.has_video:
        notes = [f"{cut.height}x{cut.width}x{cut.num_frames}", "sound" if item.has_audio else "no sound"]
    else:
        notes = [f"{cut.num_frames} frames of sound alone" if item.has_audio else "a prompt alone"]
    notes += map(str, (*next(iter(item.variants())), *item.guides))
    if item.inpaint_mask:
        notes.append(f"inpaint mask {Path(item.inpaint_mask.path).name}")
    if item.mask:
        notes.append(f"mask {Path(item.mask.path).name}")
    if cut.start:
        notes.append(f"from {cut.start:.2f} s")
    if cut.frame_stride > 1:
        notes.append(f"stride {cut.frame_stride}")
    if item.repeats > 1:
        notes.append(f"{item.repeats} repeats")
    if len(item.captions) > 1:
        notes.append(f"{len(item.captions)} captions")
    caption = " ".join(item.captions[0].removeprefix("integrated_multimodal_description:").split())
    return f"  {status:<9} {item.file} ({', '.join(notes)}): {caption[:70]}{'...' if len(caption) > 70 else ''}"


def totals(found: Survey, geometry: Geometry) -> list[str]:
    buckets = Counter(
        (item.cut.num_frames, item.cut.height, item.cut.width, item.rows(geometry)) for item in found.train
    )
    lines = [
        f"  {count:>6} at {height}x{width}x{frames} ({rows:,} rows)"
        for (frames, height, width, rows), count in buckets.most_common()
    ]
    sounding = sum(item.has_audio for item in found.train)
    counts = f"{len(found.train) - sounding} without; {len(found.held_out)} held out; {len(found.skipped)} skipped"
    return [*lines, f"  {sounding:>6} with sound, {counts}"]
