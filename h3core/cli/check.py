"""h3core check"""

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
from h3core.data.scan.preview import write_previews
from h3core.data.scan.survey import Survey, survey
from h3core.engine.base_model import open_base, peek_transformer
from h3core.engine.config import load_config, trainer_class
from h3core.geometry import Geometry

logger = logging.getLogger(__name__)

KEYS = ("file", "status", "reason", "caption", "num_frames", "height", "width", "has_audio")


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    model = open_base(config, dimensions_only=True)
    peek_transformer(config, model, required=False)
    geometry = model.geometry
    cache, surveys = Cache(config.cache_dir), []
    for index, trainer in enumerate(config.trainers):
        if (cls := trainer_class(trainer.trainer_name)).uses_cache:
            with under(f"trainers.{index}"):
                trainer.check_against(geometry)
                surveys.append((trainer, cls.usable_data(trainer, survey(trainer, geometry, cache))))
    if args.json:
        print(json.dumps({"items": [row for _, found in surveys for row in json_rows(found)]}))
    else:
        for trainer, found in surveys:
            print(
                f"{trainer.name}: {trainer.dataset_name}", *listing(found), "", *totals(found, geometry), "", sep="\n"
            )
    if args.preview:
        items = [item for _, found in surveys for item in (*found.train, *found.held_out)]
        logger.info("Wrote %d previews to %s.", len(write_previews(items, geometry, Path(args.preview))), args.preview)
    for trainer, found in surveys:
        found.require_usable(trainer)
    return 0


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
    return lines + [f"  skipped   {file}: {reason}" for file, reason in found.skipped]


def describe(item: Item, status: str) -> str:
    cut = item.cut
    notes = [
        f"{cut.height}x{cut.width}x{cut.num_frames}" if item.has_video else f"{cut.num_frames} frames of sound alone",
        ("sound" if item.has_audio else "no sound") * item.has_video,
        *map(str, next(iter(item.variants()))),
        f"mask {Path(item.mask.path).name}" if item.mask else "",
        f"from {cut.start:.2f} s" if cut.start else "",
        f"stride {cut.frame_stride}" if cut.frame_stride > 1 else "",
        f"{item.repeats} repeats" if item.repeats > 1 else "",
        f"{len(item.captions)} captions" if len(item.captions) > 1 else "",
    ]
    caption = " ".join(item.captions[0].split())
    return f"  {status:<9} {item.file} ({', '.join(filter(None, notes))}): {caption[:70]}{'...' * (len(caption) > 70)}"


def totals(found: Survey, geometry: Geometry) -> list[str]:
    buckets = Counter((item.cut.num_frames, item.cut.height, item.cut.width) for item in found.train)
    lines = [
        f"  {count:>6} at {height}x{width}x{frames} ({geometry.media_rows(frames, height, width):,} rows)"
        for (frames, height, width), count in buckets.most_common()
    ]
    sounding = sum(item.has_audio for item in found.train)
    counts = f"{len(found.train) - sounding} without; {len(found.held_out)} held out; {len(found.skipped)} skipped"
    return [*lines, f"  {sounding:>6} with sound, {counts}"]
