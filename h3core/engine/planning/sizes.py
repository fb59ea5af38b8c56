"""The sizes of the samples that a trainer will train on and validate with."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from h3core.data.conditions import Prompt, Source
from h3core.data.dataset import Sample
from h3core.data.items import GuideItem
from h3core.geometry import MAX_SIDE, Geometry
from h3core.media.clip import Cut
from h3core.packing import Condition, Guide, Text, in_row_order
from h3core.trainers.basic import BasicTrainer

Shape = tuple[int, int, int]  # frames, height, width
Known = Literal["config", "scanned", "encoded"]  # how much is known of the samples
SIZE_STEP = 0.75  # a sample with fewer rows than this share of a planned size gets a plan of its own
MOST_SIZES = 5  # for each trainer, since each is traced
LONGEST_CAPTIONS = 8  # by their bytes; the longest in tokens is among them, or close


@dataclass(frozen=True)
class SampleSize:
    shape: Shape
    text_rows: int
    conditions: tuple[Source, ...] = ()
    guides: tuple[tuple[int, int], ...] = ()  # the frames and the audio latents of each

    def rows(self, geometry: Geometry) -> int:
        return self.text_rows + self.media_rows(geometry)

    def media_rows(self, geometry: Geometry) -> int:
        rows = geometry.media_rows(*self.shape) + sum(source.rows(geometry) for source in self.conditions)
        per_frame = self.shape[1] * self.shape[2] // geometry.multiple**2
        return rows + sum(bool(n) * geometry.latent_frames(n) * per_frame + 2 * latents for n, latents in self.guides)

    def blank_sample(self, geometry: Geometry) -> Sample:
        def video(frames: int, *sides: int) -> torch.Tensor:
            grid = (side // geometry.spatial_ratio for side in sides)
            return torch.zeros(geometry.video_channels, geometry.latent_frames(frames), *grid)

        def audio(samples: int) -> torch.Tensor:
            return torch.zeros(2, geometry.audio_channels, -(-samples // geometry.samples_per_latent))

        guides = (
            Guide(
                video(n, *self.shape[1:]) if n else None,
                audio(latents * geometry.samples_per_latent) if latents else None,
            )
            for n, latents in self.guides
        )
        stock = (
            Condition(
                s.kind,
                video(s.encoded_frames(geometry), *s.size) if s.cut else None,
                audio(s.samples) if s.samples else None,
            )
            for s in self.conditions
        )
        conditions = in_row_order([*stock, *guides])
        text = Text(torch.zeros(self.text_rows, geometry.text_dim), torch.ones(self.text_rows, dtype=torch.long))
        sound = audio(geometry.audio_samples(self.shape[0]))
        return Sample("", "", video(*self.shape), sound, text, has_audio=True, seed=0, conditions=conditions)


def sizes_of(guides: Iterable[GuideItem]) -> tuple[tuple[int, int], ...]:
    return tuple((guide.num_frames, guide.audio_latents) for guide in guides)


def sample_sizes(trainer: BasicTrainer, known: Known, text_rows: int) -> dict[SampleSize, float]:
    """The sizes to plan for, the largest first, each with the share of the draws that it covers.

    They go by the trainer's samples as far as those are known, and otherwise by its config and `text_rows`.
    """
    shared, items = trainer.shared_modules, [*trainer.survey.train, *trainer.survey.held_out]
    if known == "config" or not items:
        frames = 1 if trainer.cfg.media == "stills" else trainer.cfg.num_frames
        return {by_config(trainer, (frames, *trainer.cfg.resolution), text_rows): 1.0}
    prompts = [(item, Prompt(text, next(iter(item.variants())))) for item in items for text in item.captions]
    longest = heapq.nlargest(LONGEST_CAPTIONS, prompts, key=lambda pair: pair[1].rough_rows(shared.geometry))
    declared = trainer.total_step_needs().all_prompts()
    others = heapq.nlargest(LONGEST_CAPTIONS, declared, key=lambda prompt: prompt.rough_rows(shared.geometry))
    if known == "encoded":
        entries = {entry for item, prompt in longest for entry in shared.cache_keys.texts(item, prompt.conditions)}
        entries.update(shared.cache_keys.text(*prompt) for prompt in others)
        text_rows = max(len(shared.cache.read(entry)["tags"]) for entry in entries)
    else:
        shown = [*(prompt for _, prompt in longest), *others]
        text_rows = max(fewest_rows(prompt, shared.geometry) for prompt in shown)
    draws: dict[SampleSize, int] = {}
    drawn = [(item, item.repeats) for item in trainer.survey.train] + [(item, 0) for item in trainer.survey.held_out]
    size = None
    for item, repeats in sorted(drawn, key=lambda pair: -pair[0].rows(shared.geometry)):
        is_smaller = size is not None and item.rows(shared.geometry) < SIZE_STEP * size.media_rows(shared.geometry)
        if size is None or (is_smaller and len(draws) < MOST_SIZES):
            shape = (item.cut.num_frames, item.cut.height, item.cut.width)
            size = SampleSize(
                shape, text_rows, next(iter(item.variants())), sizes_of(item.largest_guides(shared.geometry))
            )
        draws[size] = draws.get(size, 0) + repeats
    return {size: count / sum(draws.values()) for size, count in draws.items()}


def largest_validation(trainer: BasicTrainer, known: Known, text_rows: int) -> SampleSize:
    cfg, shared = trainer.cfg, trainer.shared_modules
    shape = (cfg.validation_num_frames or cfg.num_frames, *(cfg.validation_resolution or cfg.resolution))
    if known != "config" and trainer.survey.train:
        shape = trainer.validation_shape()
    if known == "config" or not trainer.requests:
        return by_config(trainer, shape, text_rows)
    sizes = []
    for request in trainer.requests:
        prompt = request.prompt
        rows = len(shared.text(*prompt).tags) if known == "encoded" else fewest_rows(prompt, shared.geometry)
        sizes.append(SampleSize(shape, rows, request.conditions, sizes_of(request.guides)))
    return max(sizes, key=lambda size: size.rows(shared.geometry))


def fewest_rows(prompt: Prompt, geometry: Geometry) -> int:
    """Count a prompt's fewest possible rows without a tokenizer: each word takes at least one token."""
    return max(1, len(prompt.text.split())) + sum(source.text_rows(geometry) for source in prompt.conditions)


def by_config(trainer: BasicTrainer, shape: Shape, text_rows: int) -> SampleSize:
    """Size a sample with the conditions that its step declares, or with one square image as the reference."""
    cfg, geometry, size = trainer.cfg, trainer.shared_modules.geometry, shape[1:]
    still = Cut(0.0, 1, *size)
    sources = [Source(kind, "", cut=still, size=size) for kind in trainer.total_step_needs().conditions]
    if cfg.task == "ref2va":
        largest = cfg.reference_geometry(geometry).reference_image_size((MAX_SIDE, MAX_SIDE), size)
        sources = [Source("image", "", cut=still, size=largest)]
    whole, rest = divmod(trainer.total_step_needs().guide_frames, cfg.num_frames)
    lengths = [shape[0]] * whole + [min(shape[0], geometry.longest_fit(rest) or 1)] * bool(rest)
    guides = tuple((frames, geometry.audio_latents(frames)) for frames in lengths)
    return SampleSize(shape, text_rows + sum(source.text_rows(geometry) for source in sources), tuple(sources), guides)
