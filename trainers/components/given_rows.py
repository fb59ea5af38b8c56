"""Given rows: train with a part of each sample given clean, as in extension, inpainting and audio to video."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from h3core.config.schema import setting, under
from h3core.data.scan.survey import Survey
from h3core.errors import ConfigError
from h3core.given import Given, between_frames, with_given
from h3core.sequence import Sample
from h3core.trainers.components import Component, Consult, Example, derive_seed
from h3core.trainers.components.config import ComponentKeys

if TYPE_CHECKING:
    from h3core.trainers.basic import BasicTrainer

PARTS = {  # with what a sample must have for each
    "start": "a clip that is longer than one of given_frames",
    "end": "a clip that is longer than one of given_frames",
    "box": "a picture of more than one row",
    "mask": "an inpaint mask, from the column `inpaint_mask` or from inpaint_mask_dir",
    "sound": "a clip with sound",
    "picture": "a clip with sound, and a trainer with an audio loss",
}
BOX_SIDES = (0.2, 0.8)  # the least and the most of the picture's height and width
USUAL_FRAMES = [5, 22, 39]


class GivenRows(Component):
    """Draws which part of each sample is given. A sample that cannot give the part that it drew is trained whole."""

    stage = "condition"
    in_sampling = False  # a prompt says itself what it gives

    def __init__(self, shares: dict[str, float], frames: Sequence[int]) -> None:
        self.shares, self.frames = shares, frames
        self.key, self.changes_examples = f"given_{next(iter(shares), 'start')}", bool(shares)

    def setup(self, trainer: BasicTrainer, trainers: Sequence[BasicTrainer]) -> None:
        self.geometry, self.logger = trainer.shared_modules.geometry, trainer.logger
        self.trains_sound = getattr(trainer.cfg, "audio_loss_weight", 1) > 0
        with under("given_frames"):
            for count in self.frames if self.shares.keys() & {"start", "end"} else ():
                self.geometry.check_num_frames(count)

    def can_give(self, part: str, frames: int, patches: int, has_video: bool, has_audio: bool, has_mask: bool) -> bool:
        if part in ("start", "end"):
            return frames > min(self.frames)
        possible = {
            "box": patches > 1,
            "mask": has_mask,
            "sound": has_audio,
            "picture": has_audio and self.trains_sound,
        }
        return has_video and possible[part]

    def select_data(self, survey: Survey) -> Survey:
        if "mask" not in self.shares and any(item.inpaint_mask for item in survey.train):
            self.logger.warning("The column inpaint_mask is not used. Set given_mask to train with it.")
        for part in self.shares:
            sizes = ((item, item.cut.height * item.cut.width // self.geometry.multiple**2) for item in survey.train)
            if not any(
                self.can_give(
                    part, item.cut.num_frames, patches, item.has_video, item.has_audio, bool(item.inpaint_mask)
                )
                for item, patches in sizes
            ):
                raise ConfigError(f"given_{part}", f"needs {PARTS[part]}, and no sample has that. Remove it.")
        return survey

    def draw(self, sample: Sample, always: bool = False) -> Given | None:
        """Choose what the sample gives, by its seed. With `always`, only among the parts that it can give."""
        geometry, rng = self.geometry, random.Random(derive_seed(sample.seed, "given"))
        video, audio, frames = sample.video, sample.audio, geometry.frames_of(sample.video.shape[1])
        height, width = (side // patch for side, patch in zip(video.shape[2:], geometry.patch_size[1:], strict=True))
        has = sample.has_video, sample.has_audio, sample.inpaint_mask is not None
        shares = {
            part: share for part, share in self.shares.items() if self.can_give(part, frames, height * width, *has)
        }
        if not shares:
            return None
        (part,) = rng.choices([*shares, None], [*shares.values(), 0 if always else max(0, 1 - sum(shares.values()))])
        whole_sound = torch.zeros(2, 1)
        if part in ("start", "end"):
            count = rng.choice([count for count in self.frames if count < frames])
            given = between_frames(
                video, audio, *((0, count) if part == "start" else (frames - count, frames)), geometry
            )
        elif part in ("box", "mask"):
            mask = sample.inpaint_mask if part == "mask" else self.box(rng, height, width)
            given = Given(video, audio, mask, whole_sound)
        elif part:
            given = (
                Given(video, audio, None, whole_sound) if part == "sound" else Given(video, audio, torch.zeros(1, 1, 1))
            )
        else:
            return None
        return given if sample.has_audio else replace(given, audio_mask=None)  # as in sampling from a silent clip

    def box(self, rng: random.Random, height: int, width: int) -> torch.Tensor:
        """Draw a box of whole rows, the same in every frame: (1, latent height, latent width)."""
        mask = torch.zeros(1, height, width)
        tall, wide = (max(1, int(rng.uniform(*BOX_SIDES) * side + 0.5) if side > 2 else 1) for side in (height, width))
        top, left = rng.randint(0, height - tall), rng.randint(0, width - wide)
        mask[:, top : top + tall, left : left + wide] = 1
        return mask.repeat_interleave(self.geometry.patch_size[1], 1).repeat_interleave(self.geometry.patch_size[2], 2)

    def __call__(self, noised: Example, consult: Consult) -> Example:
        given = self.draw(noised.sample) if self.shares else None
        if given is None:
            return noised
        shown = with_given(noised, given, self.geometry.patch_size)
        has_loss = any(own.weight and (own.mask is None or own.mask.any()) for own in (shown.video, shown.audio))
        return shown if has_loss else noised  # a loss mask may lie wholly within what is given


def share(what: str) -> float:
    value: float = setting(0.0, f"The share of samples that are given {what}.", least=0, most=1)
    return value


@dataclass(kw_only=True)
class GivenKeys(ComponentKeys):
    given_start: float = share("their first frames with that sound, as in `--extend`")
    given_end: float = share("their last frames with that sound")
    given_box: float = share("their sound, and all of the picture but a random box")
    given_mask: float = share("their sound, and all of the picture but the white of their inpaint mask")
    given_sound: float = share("their whole sound, as in `--audio`")
    given_picture: float = share("their whole picture, as in `--video`")
    given_frames: list[int] = setting(
        USUAL_FRAMES.copy, "How many frames `start` and `end` give: one of these is drawn. Each is 17n + 5.", least=5
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(self._given_shares().values()) > 1 + 1e-9:
            raise ConfigError(
                f"given_{next(iter(self._given_shares()))}", "the shares of `given` must add up to at most 1."
            )
        if not self.given_frames:
            raise ConfigError("given_frames", "is empty. Give a number of frames, or remove it.")
        if self.given_frames != USUAL_FRAMES and not (self.given_start or self.given_end):
            raise ConfigError("given_frames", "has no effect without given_start or given_end.")
        if self.inpaint_mask_dir and not self.given_mask:
            raise ConfigError("inpaint_mask_dir", "has no effect without given_mask. For loss masks, use mask_dir.")

    @property
    def gives_rows(self) -> bool:
        """Whether any sample is given a part of itself."""
        return bool(self._given_shares())

    def _given_shares(self) -> dict[str, float]:
        return {part: getattr(self, f"given_{part}") for part in PARTS if getattr(self, f"given_{part}")}

    def components_from_keys(self) -> list[Component]:
        return [*super().components_from_keys(), GivenRows(self._given_shares(), self.given_frames)]
