"""An edit that reuses the attention maps of the source's inversion, as in FateZero (arXiv 2303.09535).

On the miniature, inversion alone edits as well: see the figures in examples/README.md.
"""

from typing import Any

import torch

from h3core import Clip, ProcessorError
from h3core.custom_modules import DenseAttention, PackedLayout
from h3core.sampling import Sampler
from h3core.trainers import AudioVideoTrainer, StepNeeds


class RememberedAttention(DenseAttention):
    """In the first `share` of the schedule, the video's rows attend as they did in the inversion, to new values.

    A map has rows x rows entries a head, so it is stored as its two factors, the queries and the keys, on the host.
    """

    exact = False

    def __init__(self, share: float = 0.5) -> None:
        super().__init__()
        self.share = share
        self.stored: dict[int, tuple[PackedLayout, torch.Tensor]] = {}  # by step

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: PackedLayout) -> torch.Tensor:
        step, start = self.current_pass.step, layout.video_start
        if step is None or step.blank or step.index >= self.share * step.count:
            return super().attend(query, key, value, layout)
        if step.phase == "inversion":  # a step's last pass overwrites its earlier ones
            self.stored[step.index] = layout, torch.stack([query[:, start:], key[:, start:]]).cpu()
        elif step.index in self.stored:
            source_layout, factors = self.stored[step.index]
            if source_layout.video_start != start:  # the text's length shifts every position
                raise ProcessorError("The prompt must have as many tokens as the source's. Swap words, and add none.")
            video_query, video_key = factors.to(query.device)
            query = torch.cat([query[:, :start], video_query], dim=1)
            key = torch.cat([key[:, :start], video_key], dim=1)
        return super().attend(query, key, value, layout)


class FateZero(AudioVideoTrainer):
    """Trains as usual, and has the processors forget each source once its edit is made."""

    def step_needs(self) -> StepNeeds:
        return StepNeeds(gradient_passes=1)

    def batched_validation_forward(self, pipeline: Sampler, **kwargs: Any) -> tuple[list[str], list[Clip]]:
        try:
            return super().batched_validation_forward(pipeline, **kwargs)
        finally:
            for installed in self.transformer.installed_processors():
                if isinstance(installed.processor, RememberedAttention):
                    installed.processor.stored.clear()
