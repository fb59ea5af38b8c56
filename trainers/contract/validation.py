"""How a trainer validates: what it samples, and where that goes."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image

from h3core.custom_modules import ConfigurableH3Transformer
from h3core.custom_modules.parallel.agreement import divide, in_rounds
from h3core.data.scan.captions import trigger_pattern
from h3core.device import own_randomness, seed_globally
from h3core.files import derive_seed
from h3core.media.clip import Clip
from h3core.media.store import StoredClips
from h3core.reporting.pictures import frame_grid
from h3core.sampling import steps_for
from h3core.trainers.contract.context import TrainerState
from h3core.trainers.health import counting_passes
from h3core.trainers.shared import SharedModules


class Sampled(NamedTuple):
    titles: list[str]
    clips: list[Clip]
    logs: dict[str, float]


class ValidationHooks(TrainerState):
    """Validation runs at step 0, on the trainer's interval, at the end, and in `h3core sample`."""

    #: True if validation samples from the dataset, with or without prompts.
    validates_with_data = False

    @abstractmethod
    def construct_pipeline(self, shared_modules: SharedModules, transformer: ConfigurableH3Transformer) -> Any:
        """Build whatever `pipeline_forward` samples with, usually `shared_modules.sampler(transformer)`.

        It runs once for each validation.
        """

    @abstractmethod
    def pipeline_forward(self, pipeline: Any, **kwargs: Any) -> Clip:
        """Sample one clip, given prompt, seed, guidance_scale, height, width, num_frames and num_inference_steps."""

    @abstractmethod
    def batched_validation_forward(self, pipeline: Any, **kwargs: Any) -> tuple[list[str], list[Clip]]:
        """Sample for one of `validation_requests`, and return titles and clips.

        It gets what `pipeline_forward` does, but with a list of `guidance_scales`.
        """

    @abstractmethod
    def evaluate(self) -> dict[str, float]:
        """Measure the model after each validation's sampling, and return metrics to log."""

    @property
    def validates(self) -> bool:
        """Whether validation samples anything."""
        return self.validates_with_data or bool(self.cfg.validation_prompts)

    @property
    def validates_guided(self) -> bool:
        """Whether validation uses true guidance, and so the blank prompt."""
        return max(self.cfg.validation_guidance_scales) > 1

    def get_HW(self) -> tuple[int, int]:
        """The configured training height and width."""
        return self.cfg.resolution

    def validation_shape(self) -> tuple[int, int, int]:
        """The frames, height and width of validation's samples."""
        height, width = self.cfg.validation_resolution or self.get_HW()
        return self.cfg.validation_num_frames or self.cfg.num_frames, height, width

    def validation_requests(self) -> list[dict[str, Any]]:
        """The keyword arguments of each `batched_validation_forward` call; `conditions` and `edit` only if given."""
        requests = []
        for request in self.requests:
            arguments: dict[str, Any] = {"prompt": request.text}
            if request.conditions:
                arguments["conditions"] = request.conditions
            if request.edit:
                arguments["edit"] = request.edit
            requests += [arguments | settings for settings in self.sampling_settings()]
        return requests

    def sampling_settings(self) -> list[dict[str, Any]]:
        """The keyword arguments that all prompts share, once for each seed."""
        num_frames, height, width = self.validation_shape()
        shared = {
            "num_frames": num_frames,
            "height": height,
            "width": width,
            "num_inference_steps": self.cfg.validation_num_inference_steps,
            "guidance_scales": self.cfg.validation_guidance_scales,
        }
        return [{"seed": seed, **shared} for seed in self.cfg.validation_seeds]

    def do_validation(self, step: int, *, final: bool = False) -> bool:
        """Validate if it is due at `step`, and say whether it was. The run has activated the `AttnConfig`."""
        due = final or step % self.cfg.validation_interval == 0
        if due:
            self.global_step = step
            with torch.no_grad(), own_randomness(self.accelerator.device, self.cfg.seed):
                self.log_validation(step)
        return due

    def log_validation(self, step: int) -> None:
        """Sample every request, `evaluate`, and write and log the clips, their grid and any `ext_logs`."""
        self.ext_logs = {}
        requests = self.validation_requests()
        with StoredClips(self.gallery.folder / self.name) as clips:
            titles, counts = self._sample_requests(requests, clips)
            metrics = {**self.ext_logs, **self.evaluate()}
            if self.accelerator.is_main_process:
                if self._likeness and (shown := self._places_of_concept(requests, counts)):
                    metrics["likeness"] = self._likeness(clips[place].frames for place in shown)
                self.gallery.record(self.log_name, step, metrics)
                if clips:
                    self.gallery.show(self.name, step, titles, clips, self.make_image_into_grid(titles, clips))

    def _places_of_concept(self, requests: Sequence[Mapping[str, Any]], counts: Sequence[int]) -> list[int]:
        """The clips of the prompts with the trigger word, or else of the first prompt. An edit's source is left out."""
        prompts, trigger = [request.get("prompt") for request in requests], self.cfg.trigger_word
        wanted = [
            text for text in prompts if trigger and isinstance(text, str) and trigger_pattern(trigger).search(text)
        ]
        places: list[int] = []
        for request, count, end in zip(requests, counts, itertools.accumulate(counts), strict=True):
            if request.get("prompt") in (wanted or prompts[:1]):
                own = range(end - count, end)
                places += own[-len(request.get("guidance_scales", own)) :]
        return places

    def _sample_requests(
        self, requests: Sequence[Mapping[str, Any]], clips: StoredClips
    ) -> tuple[list[str], list[int]]:
        """Add each request's samples to `clips`, and return their titles and how many each request gave.

        The replicas take one request each at a time. The first process gets all samples, and the others' `ext_logs`.
        """
        titles: list[str] = []
        counts: list[int] = []
        if not requests:
            return titles, counts
        pipeline = self.construct_pipeline(self.shared_modules, self.transformer)

        def sample(index: int) -> Sampled:
            seed_globally(derive_seed(self.cfg.seed, "validation", index), self.accelerator.device)
            own_titles, own_clips = self.batched_validation_forward(pipeline, **requests[index])
            return Sampled(own_titles, own_clips, {name: float(value) for name, value in self.ext_logs.items()})

        passes, logs = sum(map(passes_for, self.processes.share_of(requests))), dict[str, float]()
        with counting_passes(self.transformer, f"Validating {self.name}", passes):
            for turn in in_rounds(self.processes, range(len(requests))):
                for result in divide(self.processes, turn, sample, everywhere=False):
                    clips.extend(result.clips)
                    titles += result.titles
                    counts.append(len(result.clips))
                    logs = result.logs | logs
        self.ext_logs = logs | self.ext_logs
        return titles, counts

    def make_image_into_grid(self, titles: Sequence[str], samples: Sequence[Clip]) -> Image.Image:
        """Draw the picture that is logged for a validation, and for the training clips at step 0."""
        return frame_grid(titles, samples)


def passes_for(request: Mapping[str, Any]) -> int:
    """The transformer passes that the usual sampler makes for one validation request."""
    steps = request.get("num_inference_steps", 2) - 1  # the count includes the final zero
    passes_a_step = sum(1 if scale == 1 else 2 for scale in request.get("guidance_scales", [1]))
    edit = request.get("edit")
    if edit:
        return int(steps_for(edit.strength, steps) * (edit.passes + passes_a_step))
    return int(steps * passes_a_step)
