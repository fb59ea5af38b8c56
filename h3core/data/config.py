"""The keys of a trainer that choose and shape its data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from h3core.config.schema import REQUIRED, UnsetText, convert, setting, under
from h3core.data.triggers import Subject, check_words, looks_like_list, read_subjects
from h3core.errors import ConfigError, suggest
from h3core.geometry import MAX_FRAMES, MAX_SIDE, ComfyUIGeometry, Geometry, optional_resolution, parse_resolution

MAX_REPEATS = 999_999
MAX_EPOCH = 10_000_000  # samples, repeats included
KEYFRAMES = {"first": 0.4, "last": 0.1, "both": 0.25}
TASK_KEYS = dict.fromkeys(("keyframes", "first_frame_dir", "last_frame_dir"), "fl2va")
TASK_KEYS |= dict.fromkeys(("reference_dirs", "reference_column", "reference_sizes"), "ref2va")
TASK_KEYS |= dict.fromkeys(("reference_image_short_edge", "reference_video_short_edge"), "ref2va")
MOST_SIZES = 8
MOST_TRACKS = 99
USUAL_SPLIT = UnsetText("train")


def read_split(value: Any) -> str:
    return USUAL_SPLIT if value is None else str(value) if type(value) is int else convert(str, value)


@dataclass(frozen=True, kw_only=True)
class SizeChoice:
    share: float = setting(REQUIRED, "The share of the samples that are drawn in this form.", above=0, most=1)
    take: Literal["clip", "sharpest_frame", "sound"] = setting(
        "clip", "What is trained: the clip, its sharpest frame as a still, or its sound alone."
    )
    resolution: tuple[int, int] | None = setting(
        None, "The height and width. Default: the trainer's.", parse=optional_resolution
    )
    num_frames: int | None = setting(
        None, "Train only the clip's first frames. A clip with speech keeps its length.", least=5, most=MAX_FRAMES
    )

    def __post_init__(self) -> None:
        for key, take in (("resolution", "sound"), ("num_frames", "sharpest_frame")):
            if getattr(self, key) and self.take == take:
                raise ConfigError(key, f"has no effect beside `take: {take}`. Remove it.")


def check_shares(choices: Sequence[SizeChoice]) -> None:
    if len(choices) > MOST_SIZES:
        raise ConfigError("", f"has {len(choices)} sizes, over the limit of {MOST_SIZES}. Remove some.")
    if sum(choice.share for choice in choices) > 1 + 1e-9:
        raise ConfigError("", "the shares must add up to at most 1.")


def with_the_rest(choices: Sequence[SizeChoice]) -> list[SizeChoice]:
    """Give the share that the choices leave to the clip at its full size."""
    rest = 1 - sum(choice.share for choice in choices)
    return [SizeChoice(share=rest), *choices] if rest > 1e-9 else list(choices)


@dataclass(kw_only=True)
class DataConfig:
    dataset_name: str = setting(REQUIRED, "The data: a folder of clips or of Parquet latents, a manifest, or a hub id.")
    dataset_config_name: str | None = setting(None, "The configuration of a dataset that `datasets` loads.")
    dataset_split: str = setting(
        USUAL_SPLIT,
        "The split to train on: one that `datasets` loads, or a subfolder such as `train/`. If you leave it unset, a "
        "folder without a manifest is read whole.",
        parse=read_split,
    )
    video_column: str | None = setting(None, "The column of clips or stills, if its name is not a usual one.")
    caption_column: str | None = setting(None, "The column of captions, if its name is not a usual one.")
    audio_column: str | None = setting(None, "The column of separate sound files, if its name is not a usual one.")
    reference_column: str | None = setting(None, "For ref2va, the column of references, such as `control_path`.")
    media: Literal["all", "clips", "stills", "prompts"] = setting(
        "all",
        "The kind of files to use. Sound alone counts as a clip. `prompts` reads a text file of one prompt a line.",
    )

    task: Literal["t2va", "fl2va", "ref2va"] = setting(
        "t2va", "What the model is given: text (`t2va`), text and keyframes (`fl2va`), or text and references."
    )
    keyframes: dict[str, float] = setting(
        dict,
        "For fl2va, the shares of samples that get the `first`, the `last` or `both` keyframes. The rest get none, "
        "as in t2va. Default: 0.4, 0.1 and 0.25.",
    )
    first_frame_dir: str | None = setting(
        None, "A folder of first frames, each named like its clip. Default: the clip's own first frame."
    )
    last_frame_dir: str | None = setting(
        None, "A folder of last frames, each named like its clip. Default: the clip's own last frame."
    )
    reference_dirs: list[str] = setting(list, "For ref2va, folders of references named like their clips, in order.")
    reference_sizes: Literal["diffusers", "comfyui"] | None = setting(
        None, "The program that will use the result. References are resized as it resizes them. Default: diffusers."
    )
    reference_image_short_edge: int | None = setting(
        None,
        "The short side of reference images, in pixels. Default: the pipeline's, 2048 for H3.",
        least=32,
        most=MAX_SIDE,
    )
    reference_video_short_edge: int | None = setting(
        None,
        "The short side of reference videos, in pixels. Default: the pipeline's, 768 for H3.",
        least=32,
        most=MAX_SIDE,
    )
    mask_dir: str | None = setting(
        None, "A folder of loss masks (images or videos), each named like its clip. White areas are trained."
    )
    mask_suffix: str | None = setting(None, "The name ending of masks that are beside their clips, as in `-masklabel`.")
    inpaint_mask_dir: str | None = setting(
        None,
        "For `given.mask`, a folder of masks, each named like its clip. White is generated, and the rest is given.",
    )
    guide_dir: str | None = setting(None, "A folder of guides (videos, pictures or sounds), each named like its clip.")
    guide_column: str | None = setting(None, "The column of guides, if it is not called `guide`.")
    guide_frame: int | None = setting(
        None,
        "The clip's frame at which its guide starts; below 0 it counts from the end. If you leave it unset, a picture "
        "lies at frame 0, and a video or a sound must be as long as its clip.",
        least=-(10**7),
        most=10**7,
    )
    guide_sound: bool = setting(True, "Whether the sound track of a guide video is a guide too.")
    guide_dropout: float = setting(0.0, "The share of samples that are trained without any guide.", least=0, most=0.99)
    guide_from: dict[str, float] = setting(
        dict,
        "The shares of samples that get a guide made from the clip itself: its `start` with that sound, an inner "
        "`frame`, its `sound`, or what `package.module:function` returns for its frames.",
    )
    guide_start_frames: int = setting(
        22, "The length of a `start` guide: 17n + 5 frames, or 1.", least=1, most=MAX_FRAMES
    )
    resolution: tuple[int, int] = setting(
        (480, 832), "The height and width to train at. One number means a square.", parse=parse_resolution
    )
    aspect_buckets: bool = setting(
        True, "Keep each clip's own aspect ratio, at the area of `resolution`. If false, crop the centre to that size."
    )
    num_frames: int = setting(
        124, "The frames in a sample, at 24 fps: 17n + 5, or 1 to train on single frames.", least=1, most=MAX_FRAMES
    )
    mixed_sizes: list[SizeChoice] = setting(
        list, "Other sizes to train at, each with its share of the samples. The rest are trained at the size above."
    )
    long_clips: Literal["start", "middle", "windows"] = setting(
        "start", "The part of a clip to train on if it is longer than `num_frames`. `windows` cuts it into several."
    )
    max_windows: int | None = setting(None, "The most windows to take from one clip, spread evenly over it.", least=1)
    frame_stride: int = setting(
        1, "Take every n-th frame. Above 1, the sound no longer matches and is dropped.", least=1, most=MAX_FRAMES
    )
    audio_track: int | None = setting(
        None,
        "The sound track to use in files that have several, counted from 1. Default: the one that a player chooses.",
        least=1,
        most=MOST_TRACKS,
    )
    pad_sound: bool = setting(
        False, "Lengthen sound alone with silence to the next length that H3 trains, instead of cutting off its end."
    )

    trigger_word: str | None = setting(
        None,
        "The word that replaces `[trigger]` in captions and prompts. It is put first in a caption that lacks it.",
    )
    subjects: list[Subject] = setting(
        list, "Several subjects, in place of `trigger_word`: each a word, or a mapping.", parse=read_subjects
    )
    default_caption: str | None = setting(None, "The caption of files that have none.")
    caption_per_line: bool = setting(False, "Read each line of a .txt file as a separate caption.")
    caption_dropout: float = setting(0.0, "The share of samples trained with the blank prompt.", least=0, most=1)

    repeats: int = setting(
        1, "How often each item appears in an epoch, unless the manifest sets it.", least=1, most=MAX_REPEATS
    )
    folder_repeats: bool | None = setting(
        None, "Whether a folder named `10_name` means ten repeats. If unset, it does not, and you get a warning."
    )
    pair_sampler_group_size: int = setting(1, "How many neighbouring files are shuffled as one group.", least=1)
    max_train_samples: int | None = setting(None, "Train on only this many items, the first in the dataset.", least=1)
    holdout_dataset_name: str | None = setting(None, "A second dataset that is measured and never trained on.")
    holdout_fraction: float = setting(0.0, "The share of files to hold out, chosen by the seed.", least=0, most=0.9)
    strict: bool = setting(False, "Stop at an unusable file instead of leaving it out.")
    seed: int | None = setting(
        None,
        "The seed of this trainer's order and noise. Default: the run's seed plus the trainer's index.",
        least=0,
        most=2**63,
    )

    def __post_init__(self) -> None:
        self.resolution = parse_resolution(self.resolution)
        if not self.dataset_name.strip():
            raise ConfigError("dataset_name", "is empty. Give a folder, a manifest or a hub id.")
        if self.holdout_dataset_name and self.holdout_fraction:
            raise ConfigError("holdout_fraction", "cannot be combined with holdout_dataset_name. Remove one.")
        self._check_subjects()
        with under("mixed_sizes"):
            check_shares(self.mixed_sizes)
        if self.max_windows and self.long_clips != "windows":
            raise ConfigError("max_windows", "has no effect unless long_clips is 'windows'.")
        for key, task in TASK_KEYS.items():
            if getattr(self, key) and self.task != task:
                raise ConfigError(key, f"has no effect unless task is {task}.")
        for name, share in self.keyframes.items():
            if name not in KEYFRAMES:
                raise ConfigError(f"keyframes.{name}", f"unknown key. {suggest(str(name), KEYFRAMES)}")
            if share < 0:
                raise ConfigError(f"keyframes.{name}", f"must be at least 0, got {share}.")
        if self.keyframes and not 0 < sum(self.keyframes.values()) <= 1 + 1e-9:
            raise ConfigError("keyframes", "the shares must add up to more than 0 and at most 1.")

    def _check_subjects(self) -> None:
        if self.trigger_word and looks_like_list(self.trigger_word):
            raise ConfigError("trigger_word", f"takes one word. For several, write `subjects: {self.trigger_word}`.")
        if self.trigger_word and self.subjects:
            raise ConfigError("subjects", "cannot be combined with trigger_word. Set that to null, or remove it.")
        with under("subjects"):
            if not all(isinstance(subject, Subject) for subject in self.subjects):
                self.subjects = read_subjects(self.subjects)
            check_words([subject.word for subject in self.subjects])

    def all_subjects(self) -> list[Subject]:
        """List the subjects, whether `trigger_word` or `subjects` names them."""
        return [Subject(word=self.trigger_word)] if self.trigger_word else self.subjects

    def trigger_words(self) -> list[str]:
        return [subject.word for subject in self.all_subjects()]

    def companion_dirs(self) -> list[str]:
        singles = self.first_frame_dir, self.last_frame_dir, self.mask_dir, self.inpaint_mask_dir, self.guide_dir
        return [*filter(None, singles), *self.reference_dirs]

    def keyframe_shares(self) -> tuple[tuple[str, float], ...]:
        """Return the shares of `first`, `last`, `both` and `none` that are above 0. Only fl2va has any."""
        shares = self.keyframes or KEYFRAMES
        shares = {name: shares.get(name, 0.0) for name in KEYFRAMES} | {"none": 1 - sum(shares.values())}
        return tuple(pair for pair in shares.items() if pair[1] > 1e-9 and self.task == "fl2va")

    def reference_geometry(self, geometry: Geometry) -> Geometry:
        edge = self.reference_video_short_edge or geometry.canvas_short_edge
        if self.reference_sizes == "comfyui":
            geometry = ComfyUIGeometry(**asdict(geometry), images_match_clip=self.reference_image_short_edge is None)
        return replace(
            geometry,
            canvas_short_edge=edge,
            canvas_max_pixels=geometry.canvas_max_pixels * edge**2 // geometry.canvas_short_edge**2,
            reference_image_short_edge=self.reference_image_short_edge or geometry.reference_image_short_edge,
        )
