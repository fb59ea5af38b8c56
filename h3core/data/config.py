"""The keys of a trainer that choose and shape its data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from h3core.config.schema import REQUIRED, setting
from h3core.errors import ConfigError
from h3core.geometry import parse_resolution


@dataclass(kw_only=True)
class DataConfig:
    dataset_name: str = setting(REQUIRED, "A folder of clips, a manifest, a folder of Parquet latents, or a hub id.")
    dataset_config_name: str | None = setting(None, "The configuration of a dataset that `datasets` loads.")
    dataset_split: str = setting("train", "The split of a dataset that `datasets` loads.")
    video_column: str | None = setting(None, "The column of clips or stills, if its name is not a usual one.")
    caption_column: str | None = setting(None, "The column of captions, if its name is not a usual one.")
    audio_column: str | None = setting(None, "The column of separate sound files, if its name is not a usual one.")

    resolution: tuple[int, int] = setting(
        (480, 832), "Height and width; one number is a square.", parse=parse_resolution
    )
    aspect_buckets: bool = setting(True, "Keep that area and each clip's own shape. Otherwise crop to the centre.")
    num_frames: int = setting(124, "Frames at 24 fps: 17n + 5, or 1 to train on single frames.", least=1)
    long_clips: Literal["start", "middle", "windows"] = setting("start", "What to take from a longer clip.")
    max_windows: int | None = setting(None, "The most windows from one clip, spread evenly over it.", least=1)
    frame_stride: int = setting(1, "Take every n-th frame. Above 1 the sound cannot follow, and is dropped.", least=1)

    trigger_word: str | None = setting(None, "Replaces `[trigger]`, or starts each caption that lacks it.")
    default_caption: str | None = setting(None, "The caption of files that have none.")
    caption_per_line: bool = setting(False, "Each line of a .txt file is a caption of its own.")
    caption_dropout: float = setting(0.0, "The share of samples trained with the blank prompt.", least=0, most=1)

    repeats: int = setting(1, "How often an epoch holds each item, where the manifest does not say.", least=1)
    pair_sampler_group_size: int = setting(1, "This many neighbouring files are shuffled as one group.", least=1)
    max_train_samples: int | None = setting(None, "Use only the first items.", least=1)
    holdout_dataset_name: str | None = setting(None, "A second dataset that is measured and never trained on.")
    holdout_fraction: float = setting(0.0, "The share of files to hold out, chosen by the seed.", least=0, most=0.9)
    strict: bool = setting(False, "Stop at an unusable file instead of leaving it out.")
    seed: int | None = setting(
        None, "Seeds this trainer's order and noise. Default: the run's, plus its index.", least=0
    )

    def __post_init__(self) -> None:
        self.resolution = parse_resolution(self.resolution)
        if not self.dataset_name.strip():
            raise ConfigError("dataset_name", "is empty. Give a folder, a manifest or a hub id.")
        if self.holdout_dataset_name and self.holdout_fraction:
            raise ConfigError("holdout_fraction", "cannot be combined with holdout_dataset_name. Remove one.")
        if self.max_windows and self.long_clips != "windows":
            raise ConfigError("max_windows", "has no effect unless long_clips is 'windows'.")
