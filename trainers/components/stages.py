"""Apply components stage by stage, so that they combine correctly in whatever order they are listed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import get_args

from h3core.compat.unstaged import apply_with_unstaged
from h3core.errors import TrainingError
from h3core.sequence import Example
from h3core.trainers.components.base import Consult, Objective, Stage, name_of
from h3core.trainers.components.sharing import SharedPredictions, shares_predictions

# `sample` sets the targets of swapped samples. `condition` changes what the model is shown. `guidance` says how a
# prediction is compared with the data. `target` replaces the data or weighs it, and so must come last: a model's
# prediction has guidance built in already.
STAGES = get_args(Stage)


def declared_stage(objective: Objective) -> str | None:
    stage = getattr(objective, "stage", None)
    return stage if isinstance(stage, str) and stage in STAGES else None


def in_stages(objectives: Iterable[Objective]) -> list[Objective]:
    """Sort by stage. Within a stage the order stays."""
    return sorted(objectives, key=lambda objective: STAGES.index(declared_stage(objective) or "target"))


def of_stage(objectives: Iterable[Objective], *stages: str | None) -> list[Objective]:
    return [objective for objective in objectives if declared_stage(objective) in stages]


def apply_in_stages(
    objectives: Sequence[Objective],
    listed: Sequence[Objective],
    noised: Example,
    consult: Consult,
    shared: SharedPredictions | None,
    must_repeat: Callable[[bool], bool],
) -> Example:
    """Apply the stages from `condition` on. `listed` and `must_repeat` are needed only if some declare no stage."""
    if sum(map(shares_predictions, of_stage(objectives, *STAGES[1:]))) < 2:
        shared = None
    for objective in of_stage(objectives, "condition"):
        noised = objective(noised, shared.for_component(objective) if shared else consult)
    later = of_stage(objectives, "guidance", "target", None)
    if of_stage(later, None):
        return apply_with_unstaged(
            [(each, declared_stage(each)) for each in later], listed, noised, consult, must_repeat
        )
    for objective in later:
        noised, before = objective(noised, shared.for_component(objective) if shared else consult), noised
        if not noised.has_inputs_of(before):
            problem = f"{name_of(objective)} changes the model's inputs, after others may have predicted from them."
            raise TrainingError(f'{problem} Give it the attribute stage = "condition".')
    return noised
