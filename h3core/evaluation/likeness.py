"""Score how much samples look like the training data, with DINOv2."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from h3core.errors import ConfigError
from h3core.weights import side_models

KEY = "likeness_model"
FRAMES = 4  # of each clip, evenly spaced
MOST_REFERENCES = 16  # of the training items


class FrameEmbedder:
    """DINOv2's class token for each frame. It runs on the CPU, so that it takes nothing from the memory plan."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        self.model: Any
        self.model, self.processor = side_models.load(name, KEY, AutoModel, gpu_dtype=None)
        if not self.model.config.model_type.startswith("dinov"):
            fix = "Use one such as facebook/dinov2-small."
            raise ConfigError(KEY, f"{name} is a {self.model.config.model_type} model, not DINOv2. {fix}")

    @torch.no_grad()
    def __call__(self, frames: np.ndarray) -> torch.Tensor:
        """uint8 (frames, height, width, 3) -> unit vectors for up to FRAMES of them."""
        picks = np.linspace(0, len(frames) - 1, min(FRAMES, len(frames))).round().astype(int)
        inputs = self.processor(images=list(frames[picks]), input_data_format="channels_last", return_tensors="pt")
        return torch.nn.functional.normalize(self.model(**inputs).pooler_output, dim=-1)


class Likeness:
    """The mean cosine between the frames of samples and those of the training data, which `references` decodes."""

    def __init__(self, embed: FrameEmbedder, references: Callable[[], Iterable[np.ndarray]]) -> None:
        self.embed, self.references = embed, references

    @cached_property
    def centre(self) -> torch.Tensor:
        return self.mean_embedding(self.references())

    def mean_embedding(self, clips: Iterable[np.ndarray]) -> torch.Tensor:
        return torch.stack([self.embed(frames).mean(dim=0) for frames in clips]).mean(dim=0)

    def __call__(self, clips: Iterable[np.ndarray]) -> float:
        return float(self.mean_embedding(clips) @ self.centre)
