"""Flow matching on picture and sound."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from h3core.config.schema import setting
from h3core.custom_modules import ConfigurableH3Transformer
from h3core.data.captions import BLANK
from h3core.data.dataset import Sample
from h3core.flow import Noised, add_noise, shift_sigma
from h3core.media.clip import Clip
from h3core.packing import Text, audio_to_rows, pack, video_to_rows
from h3core.sampling import Latents, Sampler
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.shared import SharedModules

HELD_OUT_LEVELS = (0.2, 0.5, 0.8)


class NoisedSample(NamedTuple):
    sample: Sample
    video: Noised
    audio: Noised


class AudioVideoTrainer(BasicTrainer):
    """`forward_step` is `add_noise`, `predict` and `compute_loss`; a subclass replaces the part it needs."""

    @dataclass(kw_only=True)
    class TrainerConfig(BasicTrainer.TrainerConfig):
        audio_loss_weight: float = setting(1.0, "The loss is the video mean plus this times the audio mean.", least=0)

    def init_shared_modules(self, shared_modules: SharedModules) -> None:
        """The schedulers and the VAEs load when they are first used."""

    def init_train_dataloader(self, shared_modules: SharedModules) -> Iterable[Any]:
        self.test_dataset = self.load_dataset(held_out=True)
        return self.make_dataloader(self.load_dataset())

    def forward_step(self, batch: Sample, shared_modules: SharedModules) -> torch.Tensor:
        noised = self.add_noise(batch)
        return self.compute_loss(noised, *self.predict(noised))

    def add_noise(self, sample: Sample, level: float | None = None) -> NoisedSample:
        """One base noise level, uniform unless given, sets both streams' sigmas as one inference step does."""
        shared, generator = self.shared_modules, torch.Generator().manual_seed(sample.seed)
        drawn = torch.rand((), generator=generator)
        base = drawn if level is None else torch.tensor(level)
        video_rows = video_to_rows(sample.video, shared.geometry.patch_size)
        video = add_noise(video_rows, shift_sigma(base, shared.scheduler.shift), generator)
        audio = add_noise(audio_to_rows(sample.audio), shift_sigma(base, shared.audio_scheduler.shift), generator)
        return NoisedSample(sample, video, audio)

    def pack(self, noised: NoisedSample, text: Text | None = None) -> dict[str, Any]:
        """The transformer's keyword arguments, for the sample's caption or for `text`."""
        return pack(
            text or noised.sample.text,
            noised.video.rows,
            noised.audio.rows,
            latent_shape=tuple(noised.sample.video.shape[1:]),
            patch_size=self.shared_modules.geometry.patch_size,
            video_time=noised.video.time,
            audio_time=noised.audio.time,
            device=self.transformer.proj_in.weight.device,
        )

    def predict(self, noised: NoisedSample, text: Text | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """The video and audio velocities, each (1, rows, channels)."""
        inputs = self.pack(noised, text)
        video, audio = self.transformer(**inputs, return_dict=False)
        if text is None and torch.is_grad_enabled():
            outputs = {"video_prediction": video, "audio_prediction": audio}
            targets = {"video_target": noised.video.target, "audio_target": noised.audio.target}
            self.save_debug_info(
                {name: value for name, value in inputs.items() if name != "layout"} | outputs | targets
            )
        return video, audio

    def compute_loss(self, noised: NoisedSample, video: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        """Two means, because one over all elements would give audio 0.4% of the weight."""
        loss = self.ext_logs["video_loss"] = noised.video.error(video)
        if noised.sample.has_audio and self.cfg.audio_loss_weight:
            audio_loss = self.ext_logs["audio_loss"] = noised.audio.error(audio)
            loss = loss + self.cfg.audio_loss_weight * audio_loss
        return loss

    def evaluate(self) -> dict[str, float]:
        """The plain flow error on the held-out samples, on the same noise each time."""
        errors: dict[str, list[torch.Tensor]] = {"video": [], "audio": []}
        for index in range(len(self.test_dataset or ())):
            sample = self.test_dataset[index]
            for turn, level in enumerate(HELD_OUT_LEVELS):
                noised = self.add_noise(replace(sample, seed=index * len(HELD_OUT_LEVELS) + turn), level)
                video, audio = self.predict(noised)
                errors["video"].append(noised.video.error(video))
                errors["audio"] += [noised.audio.error(audio)] if sample.has_audio else []
        return {f"held_out_{name}_loss": torch.stack(values).mean().item() for name, values in errors.items() if values}

    def construct_pipeline(self, shared_modules: SharedModules, transformer: ConfigurableH3Transformer) -> Sampler:
        shared = shared_modules
        return Sampler(transformer, shared.scheduler, shared.audio_scheduler, shared.geometry, shared.decode)

    def generate(self, pipeline: Sampler, prompt: str | Text, guidance_scale: float = 1.0, **kwargs: Any) -> Latents:
        text = self.shared_modules.text(prompt or BLANK) if isinstance(prompt, str) else prompt
        blank = self.shared_modules.text(BLANK) if guidance_scale != 1 else None
        return pipeline.denoise(text, guidance_scale=guidance_scale, blank=blank, **kwargs)

    def pipeline_forward(self, pipeline: Sampler, **kwargs: Any) -> Clip:
        return pipeline.decode(self.generate(pipeline, **kwargs))

    def batched_validation_forward(self, pipeline: Sampler, **kwargs: Any) -> tuple[list[str], list[Clip]]:
        scales = kwargs.pop("guidance_scales", [1.0])
        titles = [f"seed {kwargs['seed']}, guidance {scale:g}: {kwargs['prompt']}" for scale in scales]
        return titles, [self.pipeline_forward(pipeline, guidance_scale=scale, **kwargs) for scale in scales]
