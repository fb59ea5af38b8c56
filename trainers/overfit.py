"""Learn one sample by heart: the quickest proof that a setup trains at all."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from h3core.config.schema import setting
from h3core.data.items import Item
from h3core.data.scan.captions import captions_of
from h3core.data.scan.survey import Survey
from h3core.data.sources.manifest import read_manifest
from h3core.errors import ConfigError, DataError, suggest
from h3core.media.clip import Clip
from h3core.sampling import Latents, Sampler
from h3core.trainers.audio_video import AudioVideoTrainer


class OverfitTrainer(AudioVideoTrainer):
    """Learn one sample by heart. Validation shows it beside the result, and logs the cosine between their latents."""

    validates_with_data = True

    @dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        guidance_loss_scale: float = setting(1.0, "The guidance scale of the loss. 1 is the plain flow loss.", least=1)
        file_name: str | None = setting(None, "The sample to learn, if the dataset has several.")
        manifest_path: str | None = setting(None, "A manifest to check the sample's caption against.")

    def validate_trainer_config(self) -> None:
        for key in ("caption_dropout", "holdout_fraction"):
            if getattr(self.cfg, key):
                raise ConfigError(key, "overfit trains one sample as it is. Set it to 0.")
        for key in ("mixed_sizes", "late_sizes"):
            if getattr(self.cfg, key):
                raise ConfigError(key, "overfit trains one sample as it is. Remove it.")
        if self.cfg.manifest_path and not Path(self.cfg.manifest_path).is_file():
            raise ConfigError("manifest_path", f"{self.cfg.manifest_path} does not exist.")

    @classmethod
    def select_data(cls, config: Any, survey: Survey) -> Survey:
        survey = super().select_data(config, survey)
        items, skipped, wanted = survey.train, survey.skipped, config.file_name
        if wanted is not None:
            items = [i for i in items if i.file == wanted] or [i for i in items if same_file(i.file, wanted)]
            skipped = [skip for skip in skipped if same_file(skip.file, wanted)]
            if not items and not skipped:
                files = {item.file for item in survey.train}
                raise ConfigError("file_name", f"the dataset has no {wanted!r}. {suggest(wanted, files)}")
        if (count := sum(len(item.captions) for item in items)) > 1:
            files = {item.file for item in items}
            fix = f"Set it to one, such as {min(files)!r}." if len(files) > 1 else "Give it one caption and one window."
            raise ConfigError("file_name", f"overfit needs exactly one sample, but the dataset gives {count}. {fix}")
        if items:
            cls.check_caption(config, items[0])
        return Survey(items, survey.held_out, skipped)

    @staticmethod
    def check_caption(config: Any, item: Item) -> None:
        """Check the caption against the manifest. A Parquet row keeps the embedding that it was made with."""
        manifest = Path(config.manifest_path or Path(config.dataset_name, "videos2caption.json"))
        if not config.manifest_path and (item.row is None or not manifest.is_file()):
            return
        entries = [entry for entry in read_manifest(manifest, config) if same_file(entry.file, item.file)]
        if not entries:
            raise DataError(f"{manifest} does not list {item.file}. Give the manifest that the latents were made from.")
        listed = [caption for entry in entries for caption in captions_of(entry, config)]
        if item.captions[0].strip() not in listed:
            raise DataError(
                f"{item.file} was encoded with the caption {item.captions[0]!r}, but {manifest.name} says "
                f"{listed[0]!r}. Preprocess it again, or fix the manifest."
            )

    def validation_shape(self) -> tuple[int, int, int]:
        cut = self.survey.train[0].cut
        height, width = self.cfg.validation_resolution or (cut.height, cut.width)
        return self.cfg.validation_num_frames or cut.num_frames, height, width

    def validation_requests(self) -> list[dict[str, Any]]:
        return [{"prompt": None, **settings} for settings in self.sampling_settings()] + super().validation_requests()

    def batched_validation_forward(self, pipeline: Sampler, **kwargs: Any) -> tuple[list[str], list[Clip]]:
        if (prompt := kwargs.pop("prompt", None)) is not None:
            return super().batched_validation_forward(pipeline, prompt=prompt, **kwargs)
        sample = self.load_dataset()[0]
        target = Latents(sample.video, sample.audio)
        titles, clips = [f"target: {sample.caption}"], [pipeline.decode(target)]
        for scale in kwargs.pop("guidance_scales"):
            latents = self.generate(pipeline, sample, scale, **kwargs)
            cosines = closeness(latents, target)
            for name, value in cosines.items():
                self.ext_logs.setdefault(f"{name}_cosine", value)  # of the first seed and scale
            scores = ", ".join(f"{name} cosine {value:.2f}" for name, value in cosines.items())
            titles.append(f"seed {kwargs['seed']}, guidance {scale:g}: {scores or sample.caption}")
            clips.append(pipeline.decode(latents))
        return titles, clips


def closeness(sample: Latents, target: Latents) -> dict[str, float]:
    """Compute the cosine of each stream whose shapes agree. They may not if validation has a size of its own."""
    pairs = {"video": (sample.video, target.video), "audio": (sample.audio, target.audio)}
    return {
        name: torch.cosine_similarity(a.flatten(), b.flatten(), dim=0).item()
        for name, (a, b) in pairs.items()
        if a.shape == b.shape
    }


def same_file(first: str, second: str) -> bool:
    """`clip`, `clip.mp4` and `videos/clip.mp4` name one file; FastVideo's rows leave out the folder and the suffix."""
    short, long = sorted((PurePosixPath(name.replace("\\", "/")).as_posix() for name in (first, second)), key=len)
    return any(f"/{form}".endswith(f"/{short}") for form in (long, long.rpartition(".")[0]))
