"""A trainer's `late` section, which changes its sizes and its routing for the last steps of a run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from h3core.config.schema import setting, under
from h3core.data.config import SizeChoice, check_shares, with_the_rest
from h3core.errors import ConfigError
from h3core.trainers.components.config import ComponentKeys


@dataclass(kw_only=True)
class LateKeys(ComponentKeys):
    late_share: float = setting(
        0.0,
        "The share of the trainer's steps, at their end, that are trained at full size and without routing.",
        least=0,
        most=1,
    )
    late_sizes: list[SizeChoice] = setting(list, "What replaces `mixed_sizes` in those steps. Default: the full size.")
    late_clips: int | None = setting(
        None, "Train only this many of the clips in those steps, so that fewer are encoded at a second size.", least=1
    )
    late_routing: bool = setting(False, "Keep `attn_config.routing` on in those steps.")

    def __post_init__(self) -> None:
        super().__post_init__()
        routes = vars(self)["attn_config"].routing is not None  # a key of TrainerConfig
        with under("late_sizes"):
            check_shares(self.late_sizes)
        for key in ("late_sizes", "late_clips", "late_routing"):
            if getattr(self, key) and not self.late_share:
                raise ConfigError(key, "has no effect without late_share.")
        if self.late_clips and self.late_sizes == self.mixed_sizes:
            raise ConfigError("late_clips", "saves nothing, since the sizes do not change. Remove it.")
        if self.late_clips and self.pair_sampler_group_size > 1:
            raise ConfigError("late_clips", "would tear groups apart. Remove it, or pair_sampler_group_size.")
        if self.late_routing and not routes:
            raise ConfigError("late_routing", "has no effect without attn_config.routing.")
        if self.late_share and self.late_sizes == self.mixed_sizes and (self.late_routing or not routes):
            raise ConfigError("late_share", "changes nothing. It needs mixed_sizes, late_sizes or attn_config.routing.")
        for key, choice in self.listed_sizes():
            if choice.take == "sound" and not getattr(self, "audio_loss_weight", 1):
                raise ConfigError(f"{key}.take", "is sound, but this trainer has no audio loss. Use audio_video.")
            if (
                choice.take == "clip"
                and choice.resolution
                and math.prod(choice.resolution) > math.prod(self.resolution)
            ):
                problem = f"is larger than resolution, {list(self.resolution)}, which is the full size. Change one."
                raise ConfigError(f"{key}.resolution", problem)
            if choice.num_frames and choice.num_frames > self.num_frames:
                raise ConfigError(f"{key}.num_frames", f"is more than num_frames, {self.num_frames}. Raise that.")

    def size_choices(self, late: bool = False) -> list[SizeChoice]:
        """List the sizes that are drawn before the late steps, or in them. Their shares add up to 1."""
        if self.late_share == (0 if late else 1):
            return []
        return with_the_rest(self.late_sizes if late else self.mixed_sizes)

    def routes(self, late: bool, frames: int) -> bool:
        """Whether routing applies to a sample of so many frames, before the late steps or in them."""
        return vars(self)["attn_config"].routing is not None and frames > 1 and (self.late_routing or not late)

    @property
    def mixes_sizes(self) -> bool:
        """Whether any clip is trained in another form than its full one."""
        return bool(self.mixed_sizes or self.late_sizes)

    def listed_sizes(self) -> Iterator[tuple[str, SizeChoice]]:
        """List the entries of `mixed_sizes` and `late_sizes`, each with its key."""
        for key in ("mixed_sizes", "late_sizes"):
            yield from ((f"{key}.{index}", choice) for index, choice in enumerate(getattr(self, key)))
