"""Flow matching on picture and sound."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from h3core.config.schema import setting
from h3core.custom_modules import ConfigurableH3Transformer
from h3core.data.conditions import Source
from h3core.data.dataset import LatentDataset, Sample
from h3core.data.scan.captions import BLANK
from h3core.data.scan.prompts import Edit
from h3core.data.scan.survey import Skipped, Survey
from h3core.flow import add_noise, shift_sigma
from h3core.media.clip import Clip
from h3core.packing import Text, audio_to_rows, condition_rows, pack, video_to_rows
from h3core.sampling import Latents, Sampler
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.health import Health
from h3core.trainers.noise import NoiseConfig
from h3core.trainers.objectives import AudioAnchor, BaseTarget, GuidanceLoss, NoisedSample, Objective, Prediction
from h3core.trainers.shared import SharedModules


class AudioVideoTrainer(BasicTrainer):
    """`forward_step` is `add_noise`, the `objectives`, `predict` and `compute_loss`; a subclass replaces a part."""

    @dataclass(kw_only=True)
    class TrainerConfig(BasicTrainer.TrainerConfig):
        audio_loss_weight: float = setting(1.0, "The loss is the video mean plus this times the audio mean.", least=0)
        guidance_loss_scale: float = setting(4.0, "The guidance to keep built in. 1 is the plain flow loss.", least=1)
        guidance_loss_source: Literal["live", "base"] = setting("live", "The model that predicts the blank prompt.")
        guidance_loss_min_level: float = setting(
            0.0, "Below this base noise level, save the blank prompt's forward pass; try 0.15.", least=0, most=1
        )
        audio_anchor_weight: float = setting(0.0, "Where sound has no loss, hold it to the frozen base's.", least=0)
        prior_preservation: Literal["data", "base"] | None = setting(
            None, "Makes this a class dataset, trained against its own data or the frozen base's prediction."
        )
        noise: NoiseConfig = setting(NoiseConfig, "The noise levels. Default: those of inference.")
        still_noise: NoiseConfig | None = setting(None, "The same for stills. Default: `noise`.")
        health_samples: int | None = setting(
            None, "Samples that the health report measures; 0 turns it off. Default: all held out, or else 4.", least=0
        )

    def objectives(self) -> list[Objective]:
        """Applied in order. The planner counts a forward pass for each."""
        cfg, parts = self.cfg, list[Objective]()
        if cfg.prior_preservation == "base":
            parts.append(BaseTarget())
        elif cfg.guidance_loss_scale > 1:
            from_base = cfg.guidance_loss_source == "base"
            parts.append(GuidanceLoss(cfg.guidance_loss_scale, from_base, cfg.guidance_loss_min_level))
        return parts + [AudioAnchor(cfg.audio_anchor_weight)] * bool(cfg.audio_anchor_weight)

    @property
    def uses_base(self) -> bool:
        return any(
            isinstance(part, BaseTarget | AudioAnchor) or getattr(part, "from_base", False)
            for part in self.objectives()
        )

    @property
    def uses_blank(self) -> bool:
        """The health report alone is no reason to fetch the text encoder for a dataset that needs none."""
        measured = self.cfg.health_samples != 0 and not all(item.text_id for item in self.survey.train)
        return super().uses_blank or measured or any(isinstance(part, GuidanceLoss) for part in self.objectives())

    @property
    def log_name(self) -> str:
        return f"regularisation/{self.name}" if self.cfg.prior_preservation else self.name

    @classmethod
    def select_data(cls, config: Any, survey: Survey) -> Survey:
        if config.audio_loss_weight:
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

    def forward_step(self, batch: Sample, shared_modules: SharedModules) -> torch.Tensor:
        noised = self.add_noise(batch)
        for objective in self.objectives():
            noised = objective(noised, self.consult)
        return self.compute_loss(noised, *self.predict(noised))

    def add_noise(self, sample: Sample, level: float | None = None) -> NoisedSample:
        """One base noise level, drawn unless given, sets both streams' sigmas as one inference step does."""
        shared, generator = self.shared_modules, torch.Generator().manual_seed(sample.seed)
        noise = (sample.video.shape[1] == 1 and self.cfg.still_noise) or self.cfg.noise
        drawn, patch = noise.level(torch.rand((), generator=generator)), shared.geometry.patch_size
        base = drawn if level is None else torch.tensor(level)
        video_sigma = shift_sigma(base, noise.video_shift or shared.scheduler.shift)
        audio_sigma = shift_sigma(base, noise.audio_shift or shared.audio_scheduler.shift)
        video = add_noise(video_to_rows(sample.video, patch), video_sigma, generator)
        audio = add_noise(audio_to_rows(sample.audio), audio_sigma, generator)
        mask = None if sample.mask is None else video_to_rows(sample.mask.expand_as(sample.video), patch)
        return NoisedSample(
            sample,
            replace(video, name="video_loss", weight=float(sample.has_video), mask=mask),
            replace(audio, name="audio_loss", weight=self.cfg.audio_loss_weight * sample.has_audio),
            float(base),
            condition_rows(sample.conditions, patch, generator),
        )

    def pack(self, noised: NoisedSample, text: Text | None = None) -> dict[str, Any]:
        """The transformer's keyword arguments, for the sample's caption or for `text`."""
        video, audio = noised.condition_rows
        return pack(
            text or noised.sample.text,
            torch.cat([*video, noised.video.rows]),
            torch.cat([*audio, noised.audio.rows]),
            latent_shape=tuple(noised.sample.video.shape[1:]),
            patch_size=self.shared_modules.geometry.patch_size,
            video_time=noised.video.time,
            audio_time=noised.audio.time,
            device=self.transformer.proj_in.weight.device,
            conditions=noised.sample.conditions,
        )

    def predict(self, noised: NoisedSample, text: Text | None = None) -> Prediction:
        """The video and audio velocities, each (1, rows, channels), without the conditions' rows."""
        inputs = self.pack(noised, text)
        video, audio = self.transformer(**inputs, return_dict=False)
        video, audio = video[:, -len(noised.video.rows) :], audio[:, -len(noised.audio.rows) :]
        if self.cfg.debug and text is None and torch.is_grad_enabled():
            tensors = {name: value for name, value in inputs.items() if name != "layout"}
            tensors |= {"video_prediction": video, "audio_prediction": audio}
            self.save_debug_info(tensors | {"video_target": noised.video.target, "audio_target": noised.audio.target})
        return video, audio

    def consult(
        self, noised: NoisedSample, *, blank: bool = False, base: bool = False, wanted: bool = True
    ) -> Prediction | None:
        """A prediction without gradient, for the `blank` prompt or of the frozen `base`; None unless `wanted`."""
        if not (wanted or self.processes.in_lockstep):  # sharded processes must make the same passes
            return None
        if blank and noised.sample.blank is None:
            raise ValueError("The blank prompt was not encoded. Make the trainer's `uses_blank` true.")
        with torch.no_grad(), self.frozen_base() if base else nullcontext():
            prediction = self.predict(noised, noised.sample.blank if blank else None)
        return prediction if wanted else None

    def compute_loss(self, noised: NoisedSample, video: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        """Two means, because one over all elements would give audio 0.4% of the weight."""
        streams = [pair for pair in ((noised.video, video), (noised.audio, audio)) if pair[0].weight]
        self.ext_logs |= {stream.name: stream.error(prediction) for stream, prediction in streams}
        return torch.stack([stream.weight * self.ext_logs[stream.name] for stream, _ in streams]).sum()

    @cached_property
    def health(self) -> Health:
        return Health(self)

    def evaluate(self) -> dict[str, float]:
        """The health report. `sample` has no data to make one from."""
        return {} if self.test_dataset is None else self.health.measure()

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
        """From a prompt and its conditions, or from a sample's own."""
        shared = self.shared_modules
        if isinstance(prompt, Sample):
            text, blank, encoded = prompt.text, prompt.blank, prompt.conditions
        else:
            text, encoded = shared.text(prompt or BLANK, conditions), shared.conditions(conditions)
            blank = shared.text(BLANK, conditions) if guidance_scale != 1 else None
        return pipeline.denoise(text, guidance_scale=guidance_scale, blank=blank, conditions=encoded, **kwargs)

    def pipeline_forward(self, pipeline: Sampler, **kwargs: Any) -> Clip:
        return pipeline.decode(self.generate(pipeline, **kwargs))

    def batched_validation_forward(self, pipeline: Sampler, **kwargs: Any) -> tuple[list[str], list[Clip]]:
        scales, edit = kwargs.pop("guidance_scales", [1.0]), kwargs.pop("edit", None)
        titles, clips, notes = [], [], [str(source) for source in kwargs.get("conditions", ())]
        if edit:
            source = LatentDataset([edit.item], self.shared_modules.cache_keys)[0]
            titles.append(f"source {source.file}: {source.caption}")
            clips.append(pipeline.decode(Latents(source.video, source.audio)))
            notes.append(f"edited at strength {edit.strength:g}")
            kwargs |= start_of_edit(pipeline, edit, source, kwargs["seed"], kwargs["num_inference_steps"])
        for scale in scales:
            titles.append(
                ", ".join([f"seed {kwargs['seed']}", f"guidance {scale:g}", *notes]) + f": {kwargs['prompt']}"
            )
            clips.append(self.pipeline_forward(pipeline, guidance_scale=scale, **kwargs))
        return titles, clips


def has_own_step(trainer: BasicTrainer) -> bool:
    return any(
        getattr(type(trainer), name, None) is not getattr(AudioVideoTrainer, name)
        for name in ("forward_step", "predict")
    )


def warn_of_overshoot(trainers: Sequence[BasicTrainer]) -> None:
    """Where the base holds the blank prompt in place, the guidance loss multiplies all that is new by its scale."""
    own = [trainer for trainer in trainers if isinstance(trainer, AudioVideoTrainer)]
    if not any(trainer.cfg.prior_preservation == "base" for trainer in own):
        return
    for trainer in own:
        if not trainer.cfg.prior_preservation and (scale := trainer.cfg.guidance_loss_scale) > 2:
            trainer.logger.warning(
                "trainers.%d.guidance_loss_scale is %g beside a class dataset, which can exaggerate the concept. "
                "Try 2 or 1.",
                trainer.index,
                scale,
            )


def start_of_edit(pipeline: Sampler, edit: Edit, source: Sample, seed: int, steps: int) -> dict[str, Any]:
    """The arguments with which `denoise` resamples the clip."""
    options: dict[str, Any] = {"strength": edit.strength, "passes": edit.passes, "conditions": source.conditions}
    clean = Latents(source.video, source.audio)
    start = pipeline.invert(clean, source.text, seed=seed, num_inference_steps=steps, **options)
    return {"start": start, "strength": edit.strength, "num_frames": edit.item.cut.num_frames}
