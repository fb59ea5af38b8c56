"""What each trainer asks of the transformer, and what that costs. A trainer's own code never runs on fake samples."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import get_args

import torch

from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.memory.recompute import BlockPlan, Keep
from h3core.engine.config import RunConfig
from h3core.engine.planning.costs.tracing import Forward, StepCosts, trace
from h3core.engine.planning.search import activation_peak
from h3core.engine.planning.sizes import Known, SampleSize, largest_validation, sample_sizes
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.components.base import needs_of
from h3core.trainers.components.needs import StepNeeds
from h3core.trainers.noise import NoiseConfig, noise_sample
from h3core.trainers.shared import SharedModules

logger = logging.getLogger(__name__)

KEEPS: tuple[Keep, ...] = get_args(Keep)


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


@dataclass(frozen=True)
class TracedWorkload:
    costs: StepCosts
    sampling_peak: int  # the bytes of validation's forward pass, where that is the larger sample
    as_configured: bool  # or else plain processors stood in


def workloads_of(trainer: BasicTrainer, run: RunConfig, trains: bool, known: Known, text_rows: int) -> list[Workload]:
    cfg, needs = trainer.cfg, trainer.total_step_needs()
    validation_size = largest_validation(trainer, known, text_rows) if trainer.validates else None
    if trains:
        sizes = sample_sizes(trainer, known, text_rows)
        needs = replace(needs, gradient_passes=max(1, needs.gradient_passes))
    else:
        assert validation_size
        sizes, needs = {validation_size: 1.0}, StepNeeds(extra_gib=needs.extra_gib)
    declared = trainer.declares_step_needs or not trains
    # A trainer of unknown needs may pass anything, and sharded processes follow one plan whatever their samples.
    if not declared or run.parallel.shard > 1:
        sizes = {next(iter(sizes)): 1.0}
    only_blank = all(part.blank or not part.no_grad_passes for part in map(needs_of, trainer.all_components()))
    only_blank = only_blank and not trainer.step_needs().no_grad_passes
    return [
        Workload(
            name=trainer.name,
            attn_config=trainer.active_in["training" if trains else "validation"],
            size=size,
            needs=needs,
            declared=declared,
            calls=share * (cfg.train_batch_size * trainer.batches_per_step if trains else 1),
            turns=cfg.steps_taken_by(run.max_train_steps) / run.max_train_steps,
            predicts_blank_only=only_blank and not size.conditions,
            validation_attn_config=trainer.active_in["validation"],
            validation_size=validation_size if place == 0 else None,
        )
        for place, (size, share) in enumerate(sizes.items())
    ]


class Tracer:
    """Traces flow matching on blank samples through one empty transformer, and each such pass only once."""

    def __init__(self, model: ConfigurableH3Transformer, shared: SharedModules) -> None:
        self.model, self.shared = model, shared
        self.untraceable: set[AttnConfig] = set()
        self._known: dict[tuple[object, ...], StepCosts] = {}

    def trace(self, workload: Workload) -> TracedWorkload:
        needs, size, geometry = workload.needs, workload.size, self.shared.geometry
        if needs.gradient_passes:
            costs = replace(self.one_pass(workload.attn_config, size, with_gradient=True), passes=needs.gradient_passes)
        else:
            costs = self.without_gradient(workload.attn_config, size)
        if needs.no_grad_passes:
            predicted = replace(size, text_rows=1) if workload.predicts_blank_only else size
            forward = self.without_gradient(workload.attn_config, predicted)
            costs = costs.with_extra_passes(forward, needs.no_grad_passes)
        sampling_peak, sampled = 0, workload.validation_size
        if sampled and sampled.rows(geometry) > size.rows(geometry):
            forward = self.without_gradient(workload.validation_attn_config, sampled)
            sampling_peak = activation_peak(forward, [BlockPlan()] * len(forward.blocks))
        return TracedWorkload(costs, sampling_peak, workload.attn_config not in self.untraceable)

    def without_gradient(self, attn_config: AttnConfig, size: SampleSize) -> StepCosts:
        """The costs of a forward pass alone, which are the same whatever a block's plan keeps."""
        costs = self.one_pass(attn_config, size, with_gradient=False)
        blocks = [dict.fromkeys(KEEPS, block["all"]) for block in costs.blocks]
        return replace(costs, blocks=blocks, first_trained=len(blocks))

    def one_pass(self, attn_config: AttnConfig, size: SampleSize, with_gradient: bool) -> StepCosts:
        key = (attn_config, size, with_gradient, self.model.sequence_group)
        if key not in self._known:
            keeps: tuple[Keep, ...] = KEEPS if with_gradient else ("all",)
            self._known[key] = self._trace(attn_config, self._forward(size, with_gradient), keeps)
        return self._known[key]

    def _trace(self, attn_config: AttnConfig, forward: Forward, keeps: tuple[Keep, ...]) -> StepCosts:
        plain = replace(AttnConfig(), adapters=attn_config.adapters)
        if attn_config != plain and attn_config not in self.untraceable:
            try:
                return trace(self.model, attn_config, forward, keeps)
            except Exception as error:  # a user's code that needs real values
                names = ", ".join(dict.fromkeys(spec.type for spec in attn_config.specs()))
                logger.warning(
                    "The processors (%s) cannot be traced (%.200r). Falling back to keep: inputs.", names, error
                )
                self.untraceable.add(attn_config)
        return trace(self.model, plain, forward, keeps)

    def _forward(self, size: SampleSize, with_gradient: bool) -> Forward:
        geometry = self.shared.geometry
        noised = noise_sample(size.blank_sample(geometry), self.shared, NoiseConfig())

        def forward() -> torch.Tensor:
            with torch.set_grad_enabled(with_gradient):
                video, audio = noised.predict(self.model, noised.pack(geometry.patch_size, torch.device("meta")))
                return noised.video.error(video) + noised.audio.error(audio)

        return forward
