"""What a workload costs. A trainer's own code never runs on fake samples."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import torch

from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.memory.recompute import BlockPlan, Keep
from h3core.engine.planning.costs.scaling import scaled_step
from h3core.engine.planning.costs.tracing import Forward, StepCosts, trace
from h3core.engine.planning.search import activation_peak
from h3core.engine.planning.sizes import SampleSize
from h3core.engine.planning.workload import Workload
from h3core.trainers.noise import NoiseConfig, noise_sample
from h3core.trainers.shared import SharedModules

logger = logging.getLogger(__name__)

KEEPS: tuple[Keep, ...] = get_args(Keep)


@dataclass(frozen=True)
class TracedWorkload:
    costs: StepCosts
    sampling_peak: int  # the bytes of validation's forward pass, where that is the larger sample
    as_configured: bool  # or else plain processors stood in


class PassKey(NamedTuple):
    attn_config: AttnConfig
    size: SampleSize
    with_gradient: bool
    sequence_group: object


class Tracer:
    """Traces flow matching on blank samples through one empty transformer, and each such pass only once."""

    def __init__(self, model: ConfigurableH3Transformer, shared: SharedModules) -> None:
        self.model, self.shared = model, shared
        self.untraceable: set[AttnConfig] = set()
        self.passes: dict[PassKey, StepCosts] = {}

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

    def key_of(self, attn_config: AttnConfig, size: SampleSize, with_gradient: bool) -> PassKey:
        return PassKey(attn_config, replace(size, routed=False), with_gradient, self.model.sequence_group)

    def one_pass(self, attn_config: AttnConfig, size: SampleSize, with_gradient: bool) -> StepCosts:
        key = self.key_of(attn_config, size, with_gradient)
        if key not in self.passes:
            keeps: tuple[Keep, ...] = KEEPS if with_gradient else ("all",)
            self.passes[key] = self._trace(attn_config, self._forward(size, with_gradient), keeps)
        return self.passes[key]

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


class RoughTracer(Tracer):
    """Answers by scaling the passes that another tracer knows, for questions that must be quick and not exact.

    Passes with gradient of `exact_from` rows or more are traced all the same, on `model`: they decide what fits.
    The blocks before `first_trained` are taken to have no backward pass.
    """

    def __init__(
        self,
        known: Tracer,
        model: ConfigurableH3Transformer | None = None,
        exact_from: float = math.inf,
        first_trained: int = 0,
    ) -> None:
        super().__init__(model or known.model, known.shared)
        self.source: Tracer = known.source if isinstance(known, RoughTracer) else known
        self.exact_from, self.first_trained, self.untraceable = exact_from, first_trained, known.untraceable
        if self.model is known.model:
            self.passes = dict(known.passes)

    def one_pass(self, attn_config: AttnConfig, size: SampleSize, with_gradient: bool) -> StepCosts:
        key, rows = self.key_of(attn_config, size, with_gradient), size.rows(self.shared.geometry)
        alike = [other for other in self.source.passes if other.with_gradient == with_gradient]
        if key in self.passes or not alike or (with_gradient and rows >= self.exact_from):
            costs = super().one_pass(attn_config, size, with_gradient)
        else:
            nearest = min(alike, key=lambda other: abs(math.log(other.size.rows(self.shared.geometry) / rows)))
            factors = [own / other for own, other in zip(self.block_rows(key), self.block_rows(nearest), strict=True)]
            costs = scaled_step(self.source.passes[nearest], rows / nearest.size.rows(self.shared.geometry), factors)
        if not with_gradient or self.first_trained <= costs.first_trained:
            return costs
        frozen = self.without_gradient(attn_config, size).blocks[: self.first_trained]
        return replace(costs, blocks=[*frozen, *costs.blocks[self.first_trained :]], first_trained=self.first_trained)

    def block_rows(self, key: PassKey) -> list[float]:
        """Count the rows that each block gets."""
        geometry, routing, (frames, height, width) = self.shared.geometry, key.attn_config.routing, key.size.shape
        skipped = getattr(routing.create(), "share", 0) if routing else 0
        skipped *= geometry.latent_frames(frames) * height * width // geometry.multiple**2
        rows, routed = key.size.rows(geometry), key.attn_config.routed_blocks
        return [rows - skipped * (index in routed) for index in range(len(self.model.transformer_blocks))]
