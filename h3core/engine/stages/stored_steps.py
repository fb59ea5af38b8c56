"""Store the steps by which the base generates a clip, and read them back as training examples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch

from h3core.flow import Noised
from h3core.geometry import Geometry
from h3core.packing import condition_rows, rows_to_audio, rows_to_video
from h3core.sampling import Sampler, predict_plainly
from h3core.sequence import Example, Sample
from h3core.trainers.components import StoredSampling

STREAMS = ("video", "audio")


def blank_places(sample: Sample, count: int) -> list[int]:
    """Choose every second step for the blank prompt. Half of the clips take the even ones, and half the odd ones."""
    return [(place + sample.seed % 2) % count for place in range(0, count, 2)]


def sample_steps(sampler: Sampler, sample: Sample, num_inference_steps: int) -> dict[str, torch.Tensor]:
    """Sample, and return each step's rows, times and predictions, stacked along the first axis."""
    examples, stored = list(sampler.examples(sample, num_inference_steps)), defaultdict(list)
    for example in examples:
        stored["levels"].append(torch.tensor(example.level))
        for name, stream in zip(STREAMS, (example.video, example.audio), strict=True):
            stored[f"{name}_rows"].append(stream.rows)
            stored[f"{name}_times"].append(torch.tensor(stream.time))
            stored[f"{name}_targets"].append(stream.target)
    for place in blank_places(sample, len(examples)):
        predictions = predict_plainly(sampler.transformer, sampler.geometry, examples[place], sample.blank)
        for name, prediction in zip(STREAMS, predictions, strict=True):
            stored[f"{name}_blank_targets"].append(prediction[0].float())
    return {name: torch.stack(tensors).cpu() for name, tensors in stored.items()}


def read_steps(sample: Sample, stored: Mapping[str, torch.Tensor], geometry: Geometry) -> StoredSampling:
    """Turn what `sample_steps` returned for this sample into examples."""
    given = condition_rows(sample.conditions, geometry.patch_size, torch.Generator().manual_seed(sample.seed))

    def example(place: int, targets: str, number: int) -> Example:
        video, audio = (
            Noised(
                stored[f"{name}_rows"][place],
                stored[f"{name}_{targets}"][number],
                float(stored[f"{name}_times"][place]),
            )
            for name in STREAMS
        )
        return Example(sample, video, audio, float(stored["levels"][place]), given)

    steps = [example(place, "targets", place) for place in range(len(stored["levels"]))]
    blanks = [example(place, "blank_targets", number) for number, place in enumerate(blank_places(sample, len(steps)))]
    video, audio = (stream.clean(stream.target[None]) for stream in (steps[-1].video, steps[-1].audio))
    return StoredSampling(
        rows_to_video(video, sample.video.shape[1:], geometry.patch_size), rows_to_audio(audio), steps, blanks
    )
