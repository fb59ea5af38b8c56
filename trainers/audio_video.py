"""Flow matching on picture and sound."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from h3core.config.schema import setting
from h3core.custom_modules import ConfigurableH3Transformer
from h3core.data.conditions import Source
from h3core.data.dataset import LatentDataset, Sample
from h3core.data.scan.captions import BLANK
from h3core.data.scan.prompts import Edit
from h3core.data.scan.survey import Skipped, Survey
from h3core.errors import ConfigError, DataError
from h3core.media.clip import Clip
from h3core.packing import Guide
from h3core.sampling import Latents, Sampler
from h3core.trainers import trainer_config
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.components import Example, StepNeeds, spread
from h3core.trainers.components.audio_anchor import AudioAnchorKeys
from h3core.trainers.components.base import Objective
from h3core.trainers.components.class_dataset import ClassDatasetKeys
from h3core.trainers.components.given_rows import GivenRows
from h3core.trainers.components.guidance import GuidanceKeys, GuidanceLoss, warn_of_guidance
from h3core.trainers.noise import NoiseConfig, noise_sample
from h3core.trainers.shared import SharedModules
from h3core.trainers.sources import side_by_side, source_clip


class AudioVideoTrainer(BasicTrainer):
    """Flow matching on picture and sound, with validation and the health report.

    `forward_step` is `add_noise`, `apply_objectives`, `predict` and `compute_loss`; a subclass replaces a part.
    """

    @dataclass(kw_only=True)
    class TrainerConfig(ClassDatasetKeys, AudioAnchorKeys, GuidanceKeys, BasicTrainer.TrainerConfig):
        audio_loss_weight: float = setting(1.0, "The weight of the audio loss. The video loss has weight 1.", least=0)
        noise: NoiseConfig = setting(NoiseConfig, "The noise levels to train at. Default: those of inference.")
        still_noise: NoiseConfig | None = setting(None, "The noise levels for stills. Default: `noise`.")
        validation_held_out: int = setting(
            0,
            "How many held-out clips to sample again, with their own guides and given parts. Each is shown with its "
            "source on the left, the result in the middle and the real clip on the right.",
            least=0,
            most=100,
        )
        health_samples: int | None = setting(
            None,
            "How many samples the health report measures; 0 turns it off. Default: 16 held out, or else 4.",
            least=0,
        )

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.validation_held_out and not (self.holdout_fraction or self.holdout_dataset_name):
                raise ConfigError("validation_held_out", "needs held-out clips. Set holdout_fraction, or remove it.")

        def resolve_beside(self, trainers: Sequence[trainer_config.TrainerConfig]) -> None:
            self.settle_guidance_scale(trainers)

    @cached_property
    def validates_with_data(self) -> bool:  # type: ignore[override]
        """Whether validation samples from the dataset."""
        return bool(self.cfg.validation_held_out)

    def step_needs(self) -> StepNeeds:
        return StepNeeds(gradient_passes=1)

    def objectives(self) -> list[Objective]:
        cfg = self.cfg
        return [*(cfg.base_target_from_keys() or cfg.guidance_from_keys()), *cfg.audio_anchor_from_keys()]

    @property
    def built_in_guidance(self) -> float:
        listed = [objective.scale for objective in self.listed_objectives if isinstance(objective, GuidanceLoss)]
        return listed[-1] if listed else self.cfg.guidance_loss_scale  # a base or a teacher has that built in too

    def validate_beside(self, trainers: Sequence[BasicTrainer]) -> None:
        warn_of_guidance(self, trainers)

    @classmethod
    def select_data(cls, config: Any, survey: Survey) -> Survey:
        if config.audio_loss_weight or config.media == "prompts":
            return survey
        reason = "it is sound alone, and this trainer has no audio loss; give it to an audio_video trainer"
        skipped = dict.fromkeys(Skipped(i.file, reason) for i in (*survey.train, *survey.held_out) if not i.has_video)
        train, held_out = ([item for item in items if item.has_video] for items in (survey.train, survey.held_out))
        return Survey(train, held_out, [*survey.skipped, *skipped])

    def init_shared_modules(self, shared_modules: SharedModules) -> None:
        """The schedulers and the VAEs load when they are first used."""

    def init_train_dataloader(self, shared_modules: SharedModules) -> Iterable[Any]:
        self.test_dataset = self.load_dataset(held_out=True)
        return self.make_dataloader(self.load_dataset())

    def forward_step(self, batch: Any, shared_modules: SharedModules) -> torch.Tensor:
        noised = self.apply_objectives(self.add_noise(batch))
        return self.compute_loss(noised, *self.predict(noised))

    def add_noise(self, sample: Sample, level: float | None = None) -> Example:
        is_still = sample.video.shape[1] == 1
        noise = self.cfg.still_noise if is_still and self.cfg.still_noise else self.cfg.noise
        return noise_sample(sample, self.shared_modules, noise, level, self.cfg.audio_loss_weight)

    def compute_loss(self, noised: Example, video: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        """The loss of `predict`'s two velocities: the video's mean error plus the weighted audio's.

        One mean over all elements would give the sound 0.4% of the weight.
        """
        terms = []
        for stream, prediction in ((noised.video, video), (noised.audio, audio)):
            if stream.weight:
                self.ext_logs[stream.name] = stream.error(prediction)
                terms.append(stream.weight * self.ext_logs[stream.name])
        if not terms:
            problem = "A prompt alone has nothing to train toward. It needs a trainer that generates its own clips."
            raise DataError(f"{noised.sample.file} has no picture or sound that gets a loss. {problem}")
        return torch.stack(terms).sum()

    def construct_pipeline(self, shared_modules: SharedModules, transformer: ConfigurableH3Transformer) -> Sampler:
        return shared_modules.sampler(transformer)

    def generate(
        self,
        pipeline: Sampler,
        prompt: str | Sample,
        guidance_scale: float = 1.0,
        conditions: Sequence[Source] = (),
        **kwargs: Any,
    ) -> Latents:
        """Sample latents from a prompt and its conditions, or from a sample's own. `kwargs` go to `denoise`."""
        shared = self.shared_modules
        if isinstance(prompt, Sample):
            text, blank, encoded = prompt.text, prompt.blank, prompt.conditions
        else:
            text, encoded = shared.text(prompt or BLANK, conditions), shared.conditions(conditions)
            blank = shared.text(BLANK, conditions) if guidance_scale != 1 else None
        return pipeline.denoise(text, guidance_scale=guidance_scale, blank=blank, conditions=encoded, **kwargs)

    def pipeline_forward(self, pipeline: Sampler, **kwargs: Any) -> Clip:
        return pipeline.decode(self.generate(pipeline, **kwargs))

    def validation_requests(self) -> list[dict[str, Any]]:
        picks = spread(list(enumerate(self.survey.held_out)), self.cfg.validation_held_out)
        pairs = [{"prompt": item.captions[0], "held_out": index} for index, item in picks]
        return super().validation_requests() + [own | pair for pair in pairs for own in self.sampling_settings()]

    def _sample_held_out(self, pipeline: Sampler, index: int, **kwargs: Any) -> tuple[list[str], list[Clip]]:
        """Sample a held-out clip again at its own size, and put the result between its source and the clip itself."""
        sample, cut = self.load_dataset(held_out=True)[index], self.survey.held_out[index].cut
        drawn = [part.draw(sample, always=True) for part in self.keyed_components if isinstance(part, GivenRows)]
        guides, given = [part for part in sample.conditions if isinstance(part, Guide)], next(iter(drawn), None)
        shape = (cut.num_frames, cut.height, cut.width)
        sources = [source_clip(pipeline, guides, given, shape)] if guides or given else []
        target = pipeline.decode(Latents(sample.video, sample.audio))
        kwargs |= {"prompt": sample, "given": given, **dict(zip(("num_frames", "height", "width"), shape, strict=True))}
        titles, clips = [], []
        for scale in kwargs.pop("guidance_scales"):
            result = self.pipeline_forward(pipeline, guidance_scale=scale, **kwargs)
            clips.append(side_by_side([*sources, result, target], sound_of=result))
            order = "source, result, target" if sources else "result, target"
            titles.append(f"{order} of {sample.file}, seed {kwargs['seed']}, guidance {scale:g}: {sample.caption}")
        return titles, clips

    def batched_validation_forward(self, pipeline: Sampler, **kwargs: Any) -> tuple[list[str], list[Clip]]:
        if "held_out" in kwargs:
            return self._sample_held_out(pipeline, kwargs.pop("held_out"), **kwargs)
        scales, edit = kwargs.pop("guidance_scales", [1.0]), kwargs.pop("edit", None)
        titles, clips, notes = [], [], [str(source) for source in kwargs.get("conditions", ())]
        if edit:
            source = LatentDataset([edit.item], self.shared_modules.cache_keys)[0]
            titles.append(f"source {source.file}: {source.caption}")
            clips.append(pipeline.decode(Latents(source.video, source.audio)))
            notes.append(f"edited at strength {edit.strength:g}")
            schedule = {key: kwargs[key] for key in ("video_shift", "audio_shift", "levels") if key in kwargs}
            kwargs |= start_of_edit(pipeline, edit, source, kwargs["seed"], kwargs["num_inference_steps"], **schedule)
        if kwargs.get("guides") or kwargs.get("given"):
            shape = kwargs["num_frames"], kwargs["height"], kwargs["width"]
            titles.append(f"source, as the model is given it: {kwargs['prompt']}")
            clips.append(source_clip(pipeline, kwargs.get("guides", ()), kwargs.get("given"), shape))
        for scale in scales:
            titles.append(
                ", ".join([f"seed {kwargs['seed']}", f"guidance {scale:g}", *notes]) + f": {kwargs['prompt']}"
            )
            clips.append(self.pipeline_forward(pipeline, guidance_scale=scale, **kwargs))
        return titles, clips


def start_of_edit(
    pipeline: Sampler, edit: Edit, source: Sample, seed: int, steps: int, **schedule: Any
) -> dict[str, Any]:
    """The arguments with which `denoise` resamples the clip. `schedule` has the shifts and levels that it will use."""
    options: dict[str, Any] = {"strength": edit.strength, "passes": edit.passes, "conditions": source.conditions}
    clean = Latents(source.video, source.audio)
    start = pipeline.invert(clean, source.text, seed=seed, num_inference_steps=steps, **options, **schedule)
    return {"start": start, "strength": edit.strength, "num_frames": edit.item.cut.num_frames}
