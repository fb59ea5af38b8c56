"""Set aside what an earlier attempt wrote after the step from which a run goes on. It is not this run's."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from h3core.engine.output.checkpoints import is_rescue, numbered, step_of
from h3core.files import make_output_folder, rename
from h3core.reporting.samples import sampled_steps

logger = logging.getLogger(__name__)


def set_aside_results(folder: Path, step: int) -> None:
    """Move the LoRAs, exports and rescue checkpoints of the steps after `step` to `earlier-*` folders."""
    for name in ("loras", "exports", "checkpoints"):
        later = [path for path in numbered(folder / name) if step_of(path) > step]
        move(folder / name, list(filter(is_rescue, later)) if name == "checkpoints" else later)


def set_aside_samples(folder: Path, validated: int) -> None:
    """Move the samples of the steps after `validated`."""
    sampled = sampled_steps(folder / "validation").values()
    move(folder / "validation", [path for steps in sampled for step, path in steps.items() if step > validated])


def move(root: Path, paths: Sequence[Path]) -> None:
    if not paths:
        return
    places = (root.with_name(f"earlier-{root.name}-{number}") for number in itertools.count(1))
    place = next(path for path in places if not path.exists())
    make_output_folder(place)
    for path in paths:
        (target := place / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        rename(path, target)
    logger.warning("An earlier attempt left steps in %s that are not this run's. They are now in %s.", root, place)
