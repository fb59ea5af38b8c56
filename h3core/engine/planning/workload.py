"""What each trainer asks of the transformer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from h3core.custom_modules import AttnConfig
from h3core.engine.planning.sizes import Known, SampleSize, largest_validation, sample_sizes, swapped_size
from h3core.engine.stages.blueprint import Blueprint
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.components.base import Objective, needs_of
from h3core.trainers.components.needs import StepNeeds
from h3core.trainers.components.stages import of_stage


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One trainer's work on one size of sample. That on its largest has its validation too."""

    name: str
    attn_config: AttnConfig
    size: SampleSize
    needs: StepNeeds  # without a pass with gradient, it only samples
    declared: bool  # or else `needs` are a guess
    calls: float  # of `forward_step` in a step that the trainer takes part in, on this process
    turns: float  # the share of the steps that it takes part in
    predicts_blank_only: bool  # then the passes without gradient have one text row
    validation_attn_config: AttnConfig
    validation_size: SampleSize | None


class Part(NamedTuple):
    """The samples of one size and kind."""

    size: SampleSize
    share: float
    needs: StepNeeds
    components: list[Objective]  # that may make passes for them


def workloads_of(trainer: BasicTrainer, blueprint: Blueprint, known: Known, text_rows: int) -> list[Workload]:
    run, trains = blueprint.config, blueprint.trains
    cfg, declared = trainer.cfg, trainer.declares_step_needs or not trains
    validation_size = largest_validation(trainer, known, text_rows) if trainer.validates else None
    if trains:
        # A trainer of unknown needs may pass anything, and sharded processes follow one plan whatever their samples.
        parts = parts_of(trainer, sample_sizes(trainer, known, text_rows), not declared or run.parallel.shard > 1)
    else:
        measured = sample_sizes(trainer, known, text_rows) if blueprint.measures_with_data(trainer) else ()
        sizes = (replace(size, routed=False) for size in (validation_size, *measured) if size)
        largest = max(sizes, key=lambda size: size.rows(trainer.shared_modules.geometry))
        parts = [Part(largest, 1.0, StepNeeds(extra_gib=trainer.total_step_needs().extra_gib), [])]
    attn_config = trainer.active_in["training" if trains else "validation"]
    return [
        Workload(
            name=trainer.name,
            attn_config=attn_config if size.routed else replace(attn_config, routing=None),
            size=size,
            needs=needs,
            declared=declared,
            calls=share * (cfg.train_batch_size * trainer.batches_per_step if trains else 1),
            turns=cfg.steps_taken_by(run.max_train_steps) / run.max_train_steps,
            predicts_blank_only=not (size.conditions or trainer.step_needs().no_grad_passes)
            and all(own.blank or not own.no_grad_passes for own in map(needs_of, components)),
            validation_attn_config=trainer.active_in["validation"],
            validation_size=validation_size if place == 0 else None,
        )
        for place, (size, share, needs, components) in enumerate(parts)
    ]


def parts_of(trainer: BasicTrainer, sizes: dict[SampleSize, float], as_one: bool) -> list[Part]:
    """Divide a trainer's samples by size, and set apart those that are swapped for generated clips."""
    needs, components, geometry = trainer.total_step_needs(), trainer.all_components(), trainer.shared_modules.geometry
    needs = replace(needs, gradient_passes=max(1, needs.gradient_passes))
    swapped = swapped_size(trainer, next(iter(sizes)).text_rows)
    if as_one:
        every = [*sizes, *filter(None, [swapped])]
        routed = all(size.routed for size in every if size.shape[0] > 1) and any(size.routed for size in every)
        largest = max(every, key=lambda size: size.media_rows(geometry))
        return [Part(replace(largest, routed=routed), 1.0, needs, components)]
    if swapped is None or needs.swapped_share >= 1:
        return [Part(size, share, needs, components) for size, share in sizes.items()]
    # The declared passes are averages over all samples. The swapping component makes its own for its samples only.
    (swapper,) = (component for component in components if needs_of(component).swapped_share)
    first, others = of_stage(components, "sample"), [component for component in components if component is not swapper]

    def with_passes(more: float, listed: list[Objective]) -> StepNeeds:
        passes = sum(needs_of(component).no_grad_passes for component in listed if component is not swapper)
        return replace(needs, no_grad_passes=trainer.step_needs().no_grad_passes + passes + more)

    own, rest = with_passes(needs_of(swapper).no_grad_passes / needs.swapped_share, first), 1 - needs.swapped_share
    parts = [Part(size, share * rest, with_passes(0, others), others) for size, share in sizes.items()]
    return [*parts, Part(swapped, needs.swapped_share, own, first)]
