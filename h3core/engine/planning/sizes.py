"""The sizes of the samples that a trainer will train on and validate with."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

from h3core.data.conditions import Prompt, Source
from h3core.data.dataset import Sample
from h3core.data.items import GuideItem
from h3core.data.scan.shaping import black_canvas
from h3core.geometry import MAX_SIDE, Geometry
from h3core.media.clip import Cut
from h3core.packing import Condition, Guide, Text, in_row_order
from h3core.trainers.basic import BasicTrainer

Shape = tuple[int, int, int]  # frames, height, width
Known = Literal["config", "scanned", "encoded"]  # how much is known of the samples
SIZE_STEP = 0.75  # a sample with fewer rows than this share of a planned size gets a plan of its own
MOST_SIZES = 5  # for each trainer, with routing and without, since each is traced
LONGEST_CAPTIONS = 8  # by their bytes; the longest in tokens is among them, or close


@dataclass(frozen=True)
class SampleSize:
    shape: Shape
    text_rows: int
    conditions: tuple[Source, ...] = ()
    guides: tuple[tuple[int, int], ...] = ()  # the frames and the audio latents of each
    routed: bool = False  # whether the trainer's routing applies to it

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
    cfg, geometry = trainer.cfg, trainer.shared_modules.geometry
    by_items = known != "config" and (trainer.survey.train or trainer.survey.held_out)
    drawn = list(sizes_of_items(trainer, known) if by_items else sizes_by_config(trainer, text_rows))
    totals = [sum(share for _, late, share in drawn if late == phase) or 1 for phase in (False, True)]
    phases, draws = (1 - cfg.late_share, cfg.late_share), dict[SampleSize, float]()
    drawn = [(size, late, phases[late] * share / totals[late]) for size, late, share in drawn]
    for routed in (False, True):
        own = [(size, share) for size, late, share in drawn if routed == cfg.routes(late, size.shape[0])]
        planned: list[SampleSize] = []
        for size, share in sorted(own, key=lambda pair: -pair[0].media_rows(geometry)):
            step = SIZE_STEP if by_items else 1  # a config has few sizes
            is_smaller = planned and size.media_rows(geometry) < step * planned[-1].media_rows(geometry)
            if not planned or (is_smaller and len(planned) < MOST_SIZES):
                planned.append(replace(size, routed=routed))
            draws[planned[-1]] = draws.get(planned[-1], 0) + share
    return dict(sorted(draws.items(), key=lambda pair: -pair[0].media_rows(geometry)))


def full_shape(trainer: BasicTrainer) -> Shape:
    return (1 if trainer.cfg.media == "stills" else trainer.cfg.num_frames, *trainer.cfg.resolution)


def shapes_by_config(trainer: BasicTrainer) -> Iterator[tuple[Shape, bool, float]]:
    """List the shapes that the config asks for, each with whether it is for the late steps, and its share of those."""
    cfg, geometry = trainer.cfg, trainer.shared_modules.geometry
    for late in (False, True):
        for choice in cfg.size_choices(late):
            is_still = full_shape(trainer)[0] == 1 or choice.take == "sharpest_frame"
            sides = black_canvas(cfg.resolution, geometry) if choice.take == "sound" else choice.resolution
            frames = 1 if is_still else choice.num_frames or cfg.num_frames
            yield (frames, *(sides or cfg.resolution)), late, choice.share


def sizes_by_config(trainer: BasicTrainer, text_rows: int) -> Iterator[tuple[SampleSize, bool, float]]:
    for shape, late, share in shapes_by_config(trainer):
        yield by_config(trainer, shape, text_rows), late, share


def sizes_of_items(trainer: BasicTrainer, known: Known) -> Iterator[tuple[SampleSize, bool, float]]:
    """List the items' sizes in the same way. A held-out item has no share, and needs only room."""
    geometry, late_share, text_rows = trainer.shared_modules.geometry, trainer.cfg.late_share, most_text(trainer, known)
    for items, is_trained in ((trainer.survey.train, True), (trainer.survey.held_out, False)):
        for item in items:
            guides = sizes_of(item.largest_guides(geometry))
            size = SampleSize(item.cut.shape, text_rows, next(iter(item.variants())), guides)
            _, early, late = item.form or (0, 1, 1)
            for is_late, share in ((False, early * (late_share < 1)), (True, late * (late_share > 0))):
                if share:
                    yield size, is_late, share * item.repeats * is_trained


def most_text(trainer: BasicTrainer, known: Known) -> int:
    """Count the rows of the longest caption or declared prompt. Until it is encoded, that is its fewest."""
    shared, items = trainer.shared_modules, [*trainer.survey.train, *trainer.survey.held_out]
    prompts = [(item, Prompt(text, next(iter(item.variants())))) for item in items for text in item.captions]
    longest = heapq.nlargest(LONGEST_CAPTIONS, prompts, key=lambda pair: pair[1].rough_rows(shared.geometry))
    declared = trainer.total_step_needs().all_prompts()
    others = heapq.nlargest(LONGEST_CAPTIONS, declared, key=lambda prompt: prompt.rough_rows(shared.geometry))
    if known == "encoded":
        entries = {entry for item, prompt in longest for entry in shared.cache_keys.texts(item, prompt.conditions)}
        entries.update(shared.cache_keys.text(*prompt) for prompt in others)
        return max(len(shared.cache.read(entry)["tags"]) for entry in entries)
    return max(fewest_rows(prompt, shared.geometry) for prompt in [*(prompt for _, prompt in longest), *others])


def swapped_size(trainer: BasicTrainer, text_rows: int) -> SampleSize | None:
    """Size the samples that are swapped for generated clips, if there are any, by the largest of those."""
    needs, geometry = trainer.total_step_needs(), trainer.shared_modules.geometry
    if not (needs.swapped_share and needs.clips):
        return None
    sizes = (SampleSize(clip.shape, text_rows, clip.references) for clip in needs.clips)
    size = max(sizes, key=lambda size: size.media_rows(geometry))
    if trainer.cfg.task == "ref2va" and not size.conditions:  # they are chosen with the data
        size = by_config(trainer, size.shape, text_rows)
    is_stored = any(clip.stores_steps for clip in needs.clips)
    return replace(size, routed=not is_stored and trainer.cfg.routes(False, size.shape[0]))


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
