"""The largest sample that a trainer will train on or validate with."""

from __future__ import annotations

import heapq
from dataclasses import dataclass

import torch

from h3core.data.conditions import Prompt, Source
from h3core.data.dataset import Sample
from h3core.geometry import Geometry
from h3core.media.clip import Cut
from h3core.packing import Condition, Text
from h3core.trainers.basic import BasicTrainer

Shape = tuple[int, int, int]  # frames, height, width


@dataclass(frozen=True)
class SampleSize:
    shape: Shape
    text_rows: int
    conditions: tuple[Source, ...] = ()

    def rows(self, geometry: Geometry) -> int:
        return self.text_rows + geometry.media_rows(*self.shape) + sum(s.rows(geometry) for s in self.conditions)

    def blank_sample(self, geometry: Geometry) -> Sample:
        def video(frames: int, *sides: int) -> torch.Tensor:
            grid = (side // geometry.spatial_ratio for side in sides)
            return torch.zeros(geometry.video_channels, geometry.latent_frames(frames), *grid)

        def audio(samples: int) -> torch.Tensor:
            return torch.zeros(2, geometry.audio_channels, -(-samples // geometry.samples_per_latent))

        conditions = tuple(
            Condition(
                s.kind,
                video(s.encoded_frames(geometry), *s.size) if s.cut else None,
                audio(s.samples) if s.samples else None,
            )
            for s in self.conditions
        )
        text = Text(torch.zeros(self.text_rows, geometry.text_dim), torch.ones(self.text_rows, dtype=torch.long))
        sound = audio(geometry.audio_samples(self.shape[0]))
        return Sample("", "", video(*self.shape), sound, text, has_audio=True, seed=0, conditions=conditions)


def largest_sample(trainer: BasicTrainer, text_rows: int) -> SampleSize:
    """By the cached samples if the trainer has them, and otherwise by its config and `text_rows`."""
    geometry, items = trainer.shared_modules.geometry, [*trainer.survey.train, *trainer.survey.held_out]
    if not items:
        return by_config(trainer, (trainer.cfg.num_frames, *trainer.cfg.resolution), text_rows)
    item = max(items, key=lambda item: item.rows(geometry))
    prompts = [(item, Prompt(text, next(iter(item.variants())))) for item in items for text in item.captions]
    # The longest by this estimate are, or are close to, the longest in tokens.
    longest = heapq.nlargest(8, prompts, key=lambda pair: pair[1].rough_rows(geometry))
    keys, cache = trainer.shared_modules.cache_keys, trainer.shared_modules.cache
    entries = {entry for item, prompt in longest for entry in keys.texts(item, prompt.conditions)}
    text_rows = max(len(cache.read(entry)["tags"]) for entry in entries)
    return SampleSize((item.cut.num_frames, item.cut.height, item.cut.width), text_rows, next(iter(item.variants())))


def largest_validation(trainer: BasicTrainer, text_rows: int) -> SampleSize:
    cfg, shared = trainer.cfg, trainer.shared_modules
    configured = (cfg.validation_num_frames or cfg.num_frames, *(cfg.validation_resolution or cfg.resolution))
    shape = trainer.validation_shape() if trainer.survey.train else configured
    sizes = [SampleSize(shape, len(shared.text(*r.prompt).tags), r.conditions) for r in trainer.requests]
    return max(sizes, key=lambda size: size.rows(shared.geometry)) if sizes else by_config(trainer, shape, text_rows)


def by_config(trainer: BasicTrainer, shape: Shape, text_rows: int) -> SampleSize:
    """With the most keyframes that the task has, or one square image as the reference."""
    cfg, geometry, still = trainer.cfg, trainer.shared_modules.geometry, Cut(0.0, 1, *shape[1:])
    shares = dict(cfg.keyframe_shares())
    sources = [Source("first", "", cut=still, size=shape[1:])] * (2 if "both" in shares else bool(shares))
    if cfg.task == "ref2va":
        side = geometry.snap(cfg.reference_geometry(geometry).reference_image_short_edge)
        sources = [Source("image", "", cut=still, size=(side, side))]
    return SampleSize(shape, text_rows + sum(source.text_rows(geometry) for source in sources), tuple(sources))
