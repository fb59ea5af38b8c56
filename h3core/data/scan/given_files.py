"""The file of which a prompt gives the model a part: to extend it, to inpaint it, or to add the other stream."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from h3core.data.cache.keys import Keys
from h3core.data.conditions import about
from h3core.data.dataset import read_latents
from h3core.data.guides import length_of
from h3core.data.items import Item
from h3core.data.scan.shaping import Shaping, shape, sound_items
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import Finder
from h3core.errors import DataError
from h3core.geometry import FPS, Geometry
from h3core.given import Given, between_frames

logger = logging.getLogger(__name__)


class GivenFile(NamedTuple):
    role: str  # extend, inpaint, audio or video
    item: Item
    num_frames: int  # of the sample

    @classmethod
    def from_plain(cls, plain: list[Any] | None) -> GivenFile | None:
        return cls(plain[0], Item.from_plain(plain[1]), plain[2]) if plain else None

    def encoded(self, keys: Keys, size: tuple[int, int]) -> Given:
        """Read its latents from the cache, and make the masks for a sample of this height and width."""
        item, geometry, cache = self.item, keys.model.geometry, keys.cache
        grid = (side // geometry.spatial_ratio for side in size)
        video = torch.zeros(geometry.video_channels, geometry.latent_frames(self.num_frames), *grid)
        audio = torch.zeros(2, geometry.audio_channels, geometry.audio_latents(self.num_frames))
        sound = read_latents(cache, keys.audio(item))
        audio[..., : sound.shape[-1]] = sound
        if self.role == "audio":
            return Given(video, audio, None, torch.zeros(2, 1))
        picture = read_latents(cache, keys.video(item))
        video[:, : picture.shape[1]] = picture
        if self.role == "video":
            return Given(video, audio, torch.zeros(1, 1, 1))
        if mask := keys.inpaint_mask(item):
            given = Given(video, audio, cache.read(mask)["weights"], torch.zeros(2, 1))
        else:
            given = between_frames(video, audio, 0, item.cut.num_frames, geometry)
        return given if item.has_audio else replace(given, audio_mask=None)


def read_given(
    role: str, path: Path, mask: Path | None, extend_frames: int, size: tuple[int, int, int], geometry: Geometry
) -> GivenFile:
    """Read the file of a prompt's `role`. `size` is the frames, height and width that validation samples at."""
    with about(f"`{role}` file", path):
        (picture, seconds), frames = length_of(path), size[0]
        available, shaping = round(seconds * FPS), Shaping(geometry, size[1:], False, frames)
        if not picture and role != "audio":
            raise DataError("it is sound alone; give a clip")
        if not seconds and role != "inpaint":
            raise DataError("it is a still; give a clip, or use it as the first frame")
        if role == "extend":
            if geometry.longest_fit(extend_frames) != extend_frames or extend_frames >= frames:
                raise DataError(
                    f"extend_frames is {extend_frames}, and must be 17n + 5 and below the sample's {frames}"
                )
            count = geometry.longest_fit(min(available, extend_frames))
            shaping = replace(
                shaping, num_frames=count or extend_frames, start=(available - count) / FPS if count else 0
            )
        entry = Entry(path.name, path, inpaint_mask=mask).with_side_files(Finder())
        item = sound_items(path, shaping)[0] if role == "audio" else shape(entry, shaping)[0]
        if role == "extend" and item.cut.num_frames < extend_frames:
            logger.warning("%s is short, so only its last %d frames are given.", path, item.cut.num_frames)
        if item.lacks_sound and role in ("extend", "inpaint"):
            logger.warning("The sound of %s has a long gap or ends early, so all of the sound is generated.", path)
        if role != "extend" and available > item.cut.num_frames:
            logger.warning(
                "The sample has only the first %d of the %d frames of %s.", item.cut.num_frames, available, path
            )
        return GivenFile(role, replace(item, file=path.name), frames if role == "extend" else item.cut.num_frames)
