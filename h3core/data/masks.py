"""Masks: a still or a video that is white where the picture is trained or generated, reduced to the latents' grid."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from h3core.data.conditions import about
from h3core.errors import DataError
from h3core.files import digest
from h3core.geometry import FPS, Geometry
from h3core.given import resized
from h3core.media.clip import DECODING_VERSION, Cut
from h3core.media.container import is_image
from h3core.media.image import is_opaque
from h3core.media.picture import media_digest, probe_picture, read_picture
from h3core.media.video import Picture, has_side_alpha

BLACK = 0.02  # what compression leaves of black


@dataclass(frozen=True, slots=True)
class Mask:
    path: str
    id: str
    picture: Picture
    cut: Cut

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Mask:
        return cls(plain["path"], plain["id"], Picture(**plain["picture"]), Cut.from_plain(plain["cut"]))


def framed_like(picture: Picture, clip: Picture, cut: Cut) -> Cut:
    """Scale the crop of a clip's cut to another picture of the same scene, which may have any size."""
    if not math.isclose(picture.width / picture.height, clip.width / clip.height, rel_tol=0.02):
        sizes = f"{picture.width:.0f}x{picture.height:.0f} instead of {clip.width:.0f}x{clip.height:.0f}"
        raise DataError(f"its shape differs from the clip's ({sizes}); give it the same aspect ratio")
    if not cut.crop:
        return cut
    scales = (picture.width / clip.width, picture.height / clip.height) * 2
    left, top, width, height = (int(side * scale) for side, scale in zip(cut.crop, scales, strict=True))
    return replace(cut, crop=(left, top, max(1, width), max(1, height)))


def mask_for(path: Path, clip: Picture, cut: Cut, geometry: Geometry) -> Mask:
    """Read and check a mask. It covers the clip's whole picture and time, at any size, and is cut like the clip."""
    with about("mask", path):
        picture = probe_picture(path)
        cut = framed_like(picture, clip, cut)
        is_transparent = not is_opaque(path) if is_image(path) else has_side_alpha(path)
        if is_transparent:
            raise DataError("it is transparent in places; save it as white on black")
        end = cut.start + (cut.num_frames - 1) * cut.frame_stride / FPS
        if picture.duration and picture.duration < end:
            raise DataError(f"it ends at {picture.duration:.2f} s, but the clip needs {end:.2f} s; make it longer")
        cut = cut if picture.duration else replace(cut, start=0.0, num_frames=1)
        mask = Mask(str(path), digest(DECODING_VERSION, media_digest(path), asdict(cut)), picture, cut)
        if not mask_weights(mask, geometry).any():
            raise DataError(
                "it is black in all of the clip that is used; paint the areas to train or generate in white"
            )
        return mask


def mask_weights(mask: Mask, geometry: Geometry) -> torch.Tensor:
    """Average the mask's brightness under each latent, to (latent frames or 1, latent height, latent width)."""
    frames = torch.from_numpy(read_picture(Path(mask.path), mask.picture, mask.cut))
    cells = torch.cat(
        [torch.nn.functional.avg_pool2d(frame.float().mean(-1)[None], geometry.spatial_ratio) for frame in frames]
    )
    latent = torch.tensor(geometry.latent_of_each_frame(len(cells)))
    weights = torch.stack([cells[latent == index].mean(0) for index in latent.unique()]) / 255
    return torch.where(weights > BLACK, weights, 0.0)


def inpaint_mask_for(path: Path, clip: Picture, cut: Cut, geometry: Geometry) -> Mask:
    mask = mask_for(path, clip, cut, geometry)
    with about("mask", path):
        if not inpaint_weights(mask, geometry.latent_frames(cut.num_frames), geometry).any():
            side = geometry.spatial_ratio
            raise DataError(
                f"its white is too thin or too brief; make it at least {side} pixels wide, at the trained size"
            )
    return mask


def inpaint_weights(mask: Mask, latent_frames: int, geometry: Geometry) -> torch.Tensor:
    """Resize the mask as ComfyUI does, which looks only at the middle of each latent: (frames, height, width)."""
    frames = torch.from_numpy(read_picture(Path(mask.path), mask.picture, mask.cut))
    shape = (latent_frames, mask.cut.height // geometry.spatial_ratio, mask.cut.width // geometry.spatial_ratio)
    cells = torch.stack([resized(frame.float().mean(-1) / 255, shape[1:]) for frame in frames])
    return resized(torch.where(cells > 1 - BLACK, 1.0, cells * (cells > BLACK)), shape)
