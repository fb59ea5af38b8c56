"""A side module in the style of ControlNet (arXiv 2302.05543). It reads the guide, which then adds no rows."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from h3core.packing import Guide, Text, video_to_rows
from h3core.trainers import AudioVideoTrainer, Example, Prediction, setting


class ControlNet(AudioVideoTrainer):
    """Adds what a small network makes of each guide row to the target's row at the same place, before some blocks."""

    @dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        blocks: list[int] = setting(lambda: [0, 1], "The blocks before which the control is added.", least=0)
        width: int = setting(256, "The width of the side module.", least=1)

    def configure(self) -> None:
        config = self.transformer.config
        channels = config.in_channels * config.patch_size[1] * config.patch_size[2]
        self.reader = torch.nn.Sequential(torch.nn.Linear(channels, self.cfg.width), torch.nn.SiLU())
        self.writers = torch.nn.ModuleList(torch.nn.Linear(self.cfg.width, config.hidden_size) for _ in self.cfg.blocks)
        for weight in self.writers.parameters():  # so that training starts from the base's predictions
            torch.nn.init.zeros_(weight)
        for index, writer in zip(self.cfg.blocks, self.writers, strict=True):
            self.transformer.transformer_blocks[index].register_forward_pre_hook(partial(self.add_control, writer))

    def add_control(self, writer: torch.nn.Module, block: torch.nn.Module, arguments: Any) -> Any:
        control = self.transformer.carried("control")  # that of the running pass, also when it is recomputed
        if control is None:
            return None
        rows, *others = arguments
        features, place = control
        return rows.index_add(1, place, writer(features)[None].to(rows.dtype)), *others

    def predict(self, noised: Example, text: Text | None = None) -> Prediction:
        """Take the guide out of the example, and carry it beside the pass. Validation comes through here too."""
        conditions = noised.sample.conditions
        if not conditions:
            return super().predict(noised, text)
        (guide,) = conditions
        if not isinstance(guide, Guide) or guide.video is None or guide.video.shape != noised.sample.video.shape:
            raise ValueError("ControlNet needs one guide, which covers the whole clip.")
        plain = noised._replace(sample=replace(noised.sample, conditions=()), condition_rows=([], []))
        inputs, device = self.pack(plain, text), self.accelerator.device
        features = self.reader(video_to_rows(guide.video, self.shared_modules.geometry.patch_size).to(device))
        with self.transformer.carrying(control=(features, inputs["video_indices"])):
            return plain.predict(self.transformer, inputs)
