"""h3core check: list the data as it will be trained, and check the config."""

from __future__ import annotations

import argparse
import json
import logging
from collections import Counter
from pathlib import Path
from typing import Any

from h3core.data.items import Item
from h3core.data.scan import review
from h3core.data.scan.preview import write_previews
from h3core.data.scan.survey import Survey
from h3core.engine.checking import check_run
from h3core.engine.config import load_config
from h3core.geometry import Geometry

logger = logging.getLogger(__name__)

KEYS = ("file", "status", "reason", "caption", "num_frames", "height", "width", "has_audio")


def run(args: argparse.Namespace) -> int:
    checked = check_run(load_config(args.config, args.overrides), most_names=3 if args.summary else None)
    geometry, surveys = checked.geometry, checked.surveys
    if args.json:
        print(json.dumps({"items": [row for _, found in surveys for row in json_rows(found)]}))
    else:
        for trainer, found in surveys:
            lines = [] if args.summary else [*listing(found), ""]
            print(f"{trainer.name}: {trainer.dataset_name}", *lines, *totals(found, geometry), "", sep="\n", flush=True)
    if args.preview:
        items = [item for _, found in surveys for item in (*found.train, *found.held_out)]
        logger.info("Wrote %d previews to %s.", len(write_previews(items, geometry, Path(args.preview))), args.preview)
    checked.require_trainable()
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
