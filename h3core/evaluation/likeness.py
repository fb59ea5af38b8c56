"""Score how much samples look like the training data, with DINOv2."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from h3core.data.triggers import words_shown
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


def places_showing(word: str | None, texts: Sequence[str], words: Sequence[str]) -> list[int]:
    """Find the texts that show one subject: those with it alone, or else those that have others too."""
    shown = [words_shown(text, words) for text in texts]
    alone = [place for place, own in enumerate(shown) if own == [word]]
    return alone or [place for place, own in enumerate(shown) if word in own]


def metric_names(words: Sequence[str]) -> dict[str, str]:
    """Name each subject's score. Trackers read some punctuation as structure, so the names have none."""
    names: dict[str, str] = {}
    for number, word in enumerate(words, 1):
        name = "likeness_" + "".join("_" if unicodedata.category(c)[0] in "PSZC" else c for c in word.strip())
        names[word] = f"{name}_{number}" if name in names.values() else name
    return names


def likeness_metrics(
    scorers: Mapping[str | None, Likeness],
    prompts: Sequence[str],
    frames: Callable[[int], np.ndarray],
    words: Sequence[str],
) -> dict[str, float]:
    """Score each subject on the samples of its prompts. `frames` gives the sample of the prompt at a place.

    `likeness` is the mean over the subjects. With one subject or none, the first prompt serves if no prompt names it.
    """
    scores = {}
    for word, scorer in scorers.items():
        places = places_showing(word, prompts, words)
        if not places and len(words) < 2:
            places = [place for place, prompt in enumerate(prompts) if prompt == prompts[0]]
        if places:
            scores[word] = scorer(map(frames, places))
    each = {name: scores[word] for word, name in metric_names(words).items() if word in scores and len(words) > 1}
    return {"likeness": sum(scores.values()) / len(scores)} | each if scores else {}
