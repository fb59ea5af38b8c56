"""The guidance loss, and a trainer's `guidance_loss` keys."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from h3core.config.schema import Unset, setting
from h3core.errors import ConfigError
from h3core.trainers.components import BLANK, Component, Consult, Example, Protection, StepNeeds, derive_seed
from h3core.trainers.components.base import protection_of
from h3core.trainers.components.config import ComponentKeys

if TYPE_CHECKING:
    from h3core.trainers.basic import BasicTrainer

PRESERVED_SCALE = 2.0  # 4 exaggerates the concept where real clips are trained toward the base
HARMLESS = {  # beside a listed component that replaces the guidance loss
    "guidance_loss_scale": (1, 4),
    "guidance_loss_source": ("live",),
    "guidance_loss_min_level": (0,),
    "guidance_loss_share": (1,),
}


@dataclass(frozen=True)
class GuidanceLoss(Component):
    """Keep the guidance that is distilled into H3, which plain training wears off.

    The model predicts `u + s (c - u)`, where `u` is its prediction for the blank prompt and `s` is `scale`. Only the
    unguided `c` is trained to match the data. With `from_base`, the frozen base predicts `u`. That pass is skipped
    below the base noise level `min_level`, and is made only for a `share` of the samples. Its correction is then
    scaled up, so that the expected gradient stays the same.
    """

    scale: float = setting(4.0, "The guidance to keep built in.", least=1)
    from_base: bool = False
    min_level: float = setting(0.0, "The lowest base noise level that gets the blank prompt's pass.", least=0, most=1)
    share: float = 1.0

    key = "guidance_loss_scale"
    stage = "guidance"

    def __post_init__(self) -> None:
        if self.scale <= 0:
            raise ConfigError("scale", f"must be above 0, got {self.scale}.")
        if not 0 < self.share <= 1:
            raise ConfigError("share", f"must be above 0 and at most 1, got {self.share}.")

    @property
    def needs(self) -> StepNeeds:
        return StepNeeds(no_grad_passes=self.share, blank=True, base=self.from_base)

    @property
    def protection(self) -> Protection:
        return Protection(guidance_scale=self.scale, guidance_from_base=self.from_base)

    def __call__(self, noised: Example, consult: Consult) -> Example:
        differs = self.from_base or noised.sample.caption != BLANK
        is_drawn = random.Random(derive_seed(noised.sample.seed, "guidance")).random() < self.share
        wanted = differs and is_drawn and noised.level >= self.min_level
        video, audio = consult(noised, blank=True, base=self.from_base, wanted=wanted) or (None, None)
        return noised._replace(
            video=replace(noised.video, guidance=self.scale, blank=video, blank_weight=1 / self.share),
            audio=replace(noised.audio, guidance=self.scale, blank=audio, blank_weight=1 / self.share),
        )


@dataclass(kw_only=True)
class GuidanceKeys(ComponentKeys):
    guidance_loss_scale: float = setting(
        Unset(4.0),
        "The guidance scale to keep built into the model. 1 is the plain flow loss. "
        f"In a run with preservation, the default is {PRESERVED_SCALE:g}.",
        least=1,
    )
    guidance_loss_source: Literal["live", "base"] = setting(
        "live", "Which model predicts the blank prompt: the one being trained, or the frozen base."
    )
    guidance_loss_min_level: float = setting(
        0.0, "Below this base noise level, skip the blank prompt's pass to save time. Try 0.15.", least=0, most=1
    )
    guidance_loss_share: float = setting(
        1.0, "The share of the samples that get the blank prompt's pass. Its effect is scaled up.", above=0, most=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_replaced(GuidanceLoss, HARMLESS)

    def settle_guidance_scale(self, trainers: Sequence[Any]) -> None:
        """Choose the default scale, which depends on whether any trainer of the run preserves other prompts."""
        if isinstance(self.guidance_loss_scale, Unset):
            preserves = any(protection_of(trainer.configured_components()).preserves for trainer in trainers)
            is_lowered = preserves and not self.is_replaced(GuidanceLoss, HARMLESS)
            self.guidance_loss_scale = PRESERVED_SCALE if is_lowered else float(self.guidance_loss_scale)

    def guidance_from_keys(self) -> list[GuidanceLoss]:
        """Build the guidance loss, if these keys ask for it."""
        if self.guidance_loss_scale == 1 or self.is_replaced(GuidanceLoss, {}):
            return []
        options = self.guidance_loss_source == "base", self.guidance_loss_min_level, self.guidance_loss_share
        return [GuidanceLoss(self.guidance_loss_scale, *options)]


def warn_of_guidance(trainer: BasicTrainer, trainers: Sequence[BasicTrainer]) -> None:
    """Warn of a guidance loss that has no effect, or that exaggerates since the blank prompt is kept as it was."""
    own, others = protection_of(trainer.all_components()), [protection_of(t.all_components()) for t in trainers]
    if own.guidance_scale > 1 and own.has_base_target:
        trainer.logger.warning(
            "trainers.%d is trained toward the base, so its guidance loss only costs time. Remove guidance_loss "
            "from its objectives, or set guidance_loss_scale to 1.",
            trainer.index,
        )
        return
    causes = ["a class dataset" for other in others if other.has_base_target]
    if any(other.preserves and not other.generates_clips for other in others):
        causes.append("preservation on the training clips' own latents")
    if causes and not own.has_class_dataset and own.guidance_scale > PRESERVED_SCALE:
        message = "trainers.%d.guidance_loss_scale is %g beside %s, which can exaggerate the concept. Try 2 or 1."
        trainer.logger.warning(message, trainer.index, own.guidance_scale, causes[0])
