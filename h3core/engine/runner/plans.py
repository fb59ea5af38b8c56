"""Choose the blocks' plans for each of a trainer's samples, and notice a step that needs more than it declared."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from h3core.custom_modules import ConfigurableH3Transformer
from h3core.custom_modules.memory.recompute import BlockPlan

logger = logging.getLogger(__name__)


class SizedPlan(NamedTuple):
    """The blocks' plans for samples of up to so many rows beside their text."""

    media_rows: int
    blocks: list[BlockPlan]
    safe_blocks: list[BlockPlan]  # they leave the least on the device
    routed: bool = False  # then they have no room for a sample of which all rows pass


def plan_for_rows(plans: Sequence[SizedPlan], media_rows: int | None, routed: bool = False) -> SizedPlan:
    """Find the plan of the smallest size that the sample fits. One of unknown size gets the largest's."""
    fitting = [plan for plan in plans if media_rows is not None and media_rows <= plan.media_rows]
    if fitting:
        return min(fitting, key=lambda plan: (plan.routed != routed, plan.media_rows))
    return max(plans, key=lambda plan: (plan.media_rows, plan.routed == routed))


def follow(transformer: ConfigurableH3Transformer, blocks: list[BlockPlan]) -> None:
    transformer.block_plans = blocks
    transformer.streamer.hold({index for index, block in enumerate(blocks) if block.hold})


class StepPlans:
    """One trainer's plans, and the passes in each `forward_step` call that they were made for."""

    def __init__(self, name: str, plans: Sequence[SizedPlan], with_gradient: float, without_gradient: float) -> None:
        self.name, self.plans = name, plans
        self.with_gradient, self.without_gradient = with_gradient, without_gradient
        self.needs_safe_plan = False
        self.spare_passes = 0.0  # without gradient. Their declared number is an average, so unused ones carry over

    @contextmanager
    def following(self, transformer: ConfigurableH3Transformer, media_rows: int | None, routed: bool) -> Iterator[None]:
        """Run one `forward_step` call under its plan. From the first pass too many on, the safe plan is used."""
        if not self.plans:
            yield
            return
        plan, gradient_passes = plan_for_rows(self.plans, media_rows, routed), 0
        follow(transformer, plan.safe_blocks if self.needs_safe_plan else plan.blocks)
        self.spare_passes += self.without_gradient

        def count_pass(*_: object) -> None:
            nonlocal gradient_passes
            gradient_passes += torch.is_grad_enabled()
            self.spare_passes -= not torch.is_grad_enabled()
            if gradient_passes > self.with_gradient and not self.needs_safe_plan:
                self.needs_safe_plan = True
                follow(transformer, plan.safe_blocks)
                self.warn("gradient_passes", "The run goes on with its slowest and safest memory settings.")
            if self.spare_passes < 0:
                self.spare_passes = math.inf
                self.warn("no_grad_passes", "The run may take longer than planned.")

        with transformer.register_forward_pre_hook(count_pass):
            yield

    def warn(self, key: str, consequence: str) -> None:
        logger.warning(
            "Trainer '%s' makes more passes than it declares. %s Raise %s in step_needs or an objective's needs.",
            self.name,
            consequence,
            key,
        )
