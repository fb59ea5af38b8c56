"""A trainer written straight on `BasicTrainer`: the plain flow loss for t2va, with every step spelled out."""

from collections.abc import Iterable
from typing import Any

import torch

from h3core import Clip, Sample
from h3core.custom_modules import ConfigurableH3Transformer
from h3core.flow import add_noise, shift_sigma
from h3core.packing import audio_to_rows, pack, video_to_rows
from h3core.sampling import Sampler
from h3core.trainers import BasicTrainer, SharedModules


class PlainFlowTrainer(BasicTrainer):
    def init_shared_modules(self, shared_modules: SharedModules) -> None:
        self.shifts = shared_modules.scheduler.shift, shared_modules.audio_scheduler.shift

    def init_train_dataloader(self, shared_modules: SharedModules) -> Iterable[Any]:
        self.test_dataset = self.load_dataset(held_out=True)
        return self.make_dataloader(self.load_dataset())

    def forward_step(self, batch: Sample, shared_modules: SharedModules) -> torch.Tensor:
        generator, patch = torch.Generator().manual_seed(batch.seed), shared_modules.geometry.patch_size
        level = torch.rand((), generator=generator)
        video = add_noise(video_to_rows(batch.video, patch), shift_sigma(level, self.shifts[0]), generator)
        audio = add_noise(audio_to_rows(batch.audio), shift_sigma(level, self.shifts[1]), generator)
        inputs = pack(
            batch.text,
            video.rows,
            audio.rows,
            latent_shape=batch.video.shape[1:],
            patch_size=patch,
            video_time=video.time,
            audio_time=audio.time,
            device=self.accelerator.device,
        )
        output = self.transformer(**inputs)
        return batch.has_video * video.error(output.sample) + batch.has_audio * audio.error(output.audio_sample)

    def construct_pipeline(self, shared_modules: SharedModules, transformer: ConfigurableH3Transformer) -> Sampler:
        return shared_modules.sampler(transformer)

    def pipeline_forward(self, pipeline: Sampler, **kwargs: Any) -> Clip:
        text = self.shared_modules.text(kwargs.pop("prompt"))
        blank = self.shared_modules.text(" ") if kwargs["guidance_scale"] > 1 else None
        return pipeline.decode(pipeline.denoise(text, blank=blank, **kwargs))

    def batched_validation_forward(self, pipeline: Sampler, **kwargs: Any) -> tuple[list[str], list[Clip]]:
        scales = kwargs.pop("guidance_scales")
        clips = [self.pipeline_forward(pipeline, guidance_scale=scale, **kwargs) for scale in scales]
        return [f"guidance {scale:g}: {kwargs['prompt']}" for scale in scales], clips
