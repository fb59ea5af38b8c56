"""Show what a sample was given, as a clip that can stand beside the result."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from h3core.geometry import FPS, Geometry
from h3core.given import Given, resized
from h3core.media.clip import Clip
from h3core.packing import Guide
from h3core.sampling import Latents, Sampler


def source_clip(sampler: Sampler, guides: Sequence[Guide], given: Given | None, shape: tuple[int, int, int]) -> Clip:
    """Put the given parts and the guides at their places in a clip of `shape`. All else is black and silent."""
    geometry = sampler.geometry
    frames = np.zeros((*shape, 3), np.uint8)
    sound = np.zeros((2, geometry.audio_samples(shape[0])), np.float32)
    if given:
        clip, (video_mask, audio_mask) = sampler.decode(Latents(given.video, given.audio)), given.latent_masks()
        assert clip.sound is not None
        for index, latent in enumerate(geometry.latent_of_each_frame(shape[0])):
            is_given = (
                (video_mask[latent] < 0.5).numpy().repeat(geometry.spatial_ratio, 0).repeat(geometry.spatial_ratio, 1)
            )
            frames[index] = clip.frames[index] * is_given[..., None]
        sound += clip.sound[:, : sound.shape[1]] * (1 - resized(audio_mask, sound.shape).numpy())
    for guide in guides:
        clip = sampler.decode(filled(guide, geometry))
        if guide.video is not None:
            frames[guide.frame : guide.frame + len(clip.frames)] = clip.frames[: shape[0] - guide.frame]
        if guide.audio is not None and clip.sound is not None:
            place = sound[:, round(guide.frame / FPS * geometry.sample_rate) :][:, : clip.sound.shape[1]]
            place[:] = clip.sound[:, : place.shape[1]]
    return Clip(frames, sound, geometry.sample_rate)


def filled(guide: Guide, geometry: Geometry) -> Latents:
    """Stand small latents in for the stream that a guide lacks, since both are decoded together."""
    video = torch.zeros(geometry.video_channels, 1, 2, 2) if guide.video is None else guide.video
    return Latents(video, torch.zeros(2, geometry.audio_channels, 2) if guide.audio is None else guide.audio)


def side_by_side(clips: Sequence[Clip], sound_of: Clip) -> Clip:
    return Clip(np.concatenate([clip.frames for clip in clips], axis=2), sound_of.sound, sound_of.sample_rate)
