"""How frames, pixels and samples map to latents and rows."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

from h3core.errors import ConfigError

FPS = 24
AUDIO_LATENTS_PER_SECOND = 40
MAX_ASPECT = 4.0
LONGEST_CLIP = 362  # frames: H3 makes up to 15 s
# Far beyond that, and beyond its canvas of 768x1344.
MAX_FRAMES = 3_600
MAX_SIDE = 8_192


@dataclass(frozen=True)
class Geometry:
    """A checkpoint's dimensions. The defaults are the released model's."""

    spatial_ratio: int = 16
    video_channels: int = 24
    patch_size: tuple[int, int, int] = (1, 2, 2)
    frames_per_chunk: int = 17
    latents_per_chunk: int = 5
    audio_channels: int = 32
    sample_rate: int = 32_000
    text_dim: int = 5120
    # How the pipeline sizes references: videos to its canvas, and images by their short edge.
    canvas_short_edge: int = 768
    canvas_max_pixels: int = 768 * 1344
    reference_image_short_edge: int = 2048

    @property
    def multiple(self) -> int:
        """The number that a frame's height and width must be multiples of."""
        return self.spatial_ratio * self.patch_size[2]

    @property
    def samples_per_latent(self) -> int:
        return self.sample_rate // AUDIO_LATENTS_PER_SECOND

    def longest_fit(self, num_frames: int) -> int:
        """The longest 17n + 5 within `num_frames`, or 0."""
        chunks = (num_frames - self.latents_per_chunk) // self.frames_per_chunk
        return max(0, chunks * self.frames_per_chunk + self.latents_per_chunk)

    def padded_length(self, seconds: float) -> int:
        """The shortest 17n + 5 that lasts `seconds`, give or take the rounding of a time in a manifest."""
        return self.longest_fit(math.ceil(seconds * FPS - 0.05) + self.frames_per_chunk - 1)

    def latent_frames(self, num_frames: int) -> int:
        if num_frames == 1:
            return 1
        return (num_frames - self.latents_per_chunk) // self.frames_per_chunk * self.latents_per_chunk + 2

    def frames_of(self, latent_frames: int) -> int:
        """The inverse of `latent_frames`."""
        if latent_frames == 1:
            return 1
        return (latent_frames - 2) // self.latents_per_chunk * self.frames_per_chunk + self.latents_per_chunk

    def latent_of_each_frame(self, num_frames: int) -> list[int]:
        """Of each 17 frames, the first has a latent frame to itself, and the others share one by fours."""
        shared_by = (self.frames_per_chunk - 1) // (self.latents_per_chunk - 1)
        places = (divmod(frame, self.frames_per_chunk) for frame in range(num_frames))
        return [chunk * self.latents_per_chunk + (place + shared_by - 1) // shared_by for chunk, place in places]

    def audio_latents(self, num_frames: int) -> int:
        return round(num_frames / FPS * AUDIO_LATENTS_PER_SECOND)

    def audio_samples(self, num_frames: int) -> int:
        """Count a clip's audio samples, in whole latents: the audio VAE would round a partial one up."""
        return self.audio_latents(num_frames) * self.samples_per_latent

    def media_rows(self, num_frames: int, height: int, width: int) -> int:
        """Count the rows of a sample, without its text."""
        per_frame = (height // self.multiple) * (width // self.multiple)
        return self.latent_frames(num_frames) * per_frame + 2 * self.audio_latents(num_frames)

    def bucket(self, resolution: tuple[int, int], aspect: float) -> tuple[int, int]:
        """The (height, width) with about the area of `resolution` and the shape `aspect` = width / height."""
        aspect = min(max(aspect, 1 / MAX_ASPECT), MAX_ASPECT)
        height = math.sqrt(resolution[0] * resolution[1] / aspect)
        return self.snap(height), self.snap(height * aspect)

    def snap(self, side: float) -> int:
        return max(1, round(side / self.multiple)) * self.multiple

    def reference_image_size(self, size: tuple[int, int], target: tuple[int, int]) -> tuple[int, int]:
        """The (height, width) at which the model sees a reference image of `size`, beside a clip of size `target`."""
        scale = self.reference_image_short_edge / min(size)
        return self.snap(size[0] * scale), self.snap(size[1] * scale)

    def reference_video_size(self, size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
        """The (height, width) at which the model sees a reference video, given the pipeline's `canvas` for it."""
        return canvas

    def check_sizes(self, settings: Any, prefix: str = "") -> None:
        """Check the `resolution` and the `num_frames` of some settings, where they are set."""
        for key, check in (("resolution", self.check_resolution), ("num_frames", self.check_num_frames)):
            if (value := getattr(settings, prefix + key)) is not None:
                try:
                    check(value)
                except ConfigError as error:
                    raise error.under(prefix + key) from None

    def check_resolution(self, resolution: tuple[int, int]) -> None:
        if max(resolution) > MAX_SIDE:
            raise ConfigError("", f"a side may have at most {MAX_SIDE} pixels, got {list(resolution)}.")
        if any(side % self.multiple for side in resolution):
            nearest = [self.snap(side) for side in resolution]
            raise ConfigError("", f"sides must be multiples of {self.multiple}, got {list(resolution)}. Try {nearest}.")

    def check_num_frames(self, num_frames: int) -> None:
        if num_frames > MAX_FRAMES:
            raise ConfigError("", f"must be at most {MAX_FRAMES}, got {num_frames}.")
        if num_frames not in (1, below := self.longest_fit(num_frames)):
            form = f"{self.frames_per_chunk}n + {self.latents_per_chunk}"
            above = self.longest_fit(num_frames + self.frames_per_chunk)
            raise ConfigError("", f"must be {form}, or 1 for stills; got {num_frames}. Try {below or 1} or {above}.")


@dataclass(frozen=True)
class ComfyUIGeometry(Geometry):
    """Sizes references as ComfyUI does, which never enlarges one."""

    images_match_clip: bool = True  # its `match`; otherwise its `max`, which limits only the short edge

    def reference_image_size(self, size: tuple[int, int], target: tuple[int, int]) -> tuple[int, int]:
        scale = self.reference_image_short_edge / min(size)
        if self.images_match_clip:
            scale = math.sqrt(math.prod(target) / math.prod(size))
        return self.snap(size[0] * min(1, scale)), self.snap(size[1] * min(1, scale))

    def reference_video_size(self, size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
        return (self.snap(size[0]), self.snap(size[1])) if math.prod(size) < math.prod(canvas) else canvas


def optional_resolution(value: Any) -> tuple[int, int] | None:
    """Read a resolution in any of its usual forms, or None."""
    return None if value is None else parse_resolution(value)


def parse_resolution(value: Any) -> tuple[int, int]:
    """Read (height, width) from 1024, "1024", [480, 832], "[480, 832]" or "480x832"."""
    sides = value
    if isinstance(value, str) and re.fullmatch(r"\s*[\[(]?\s*\d{1,18}\s*([,xX]\s*\d{1,18}\s*)?[\])]?\s*", value):
        sides = [int(side) for side in re.findall(r"\d+", value)]
    sides = list(sides) if isinstance(sides, list | tuple) else [sides]
    if len(sides) not in (1, 2) or not all(type(side) is int and side > 0 for side in sides):
        raise ConfigError("", f"expected [height, width] or one number for a square, got {value!r}.")
    return sides[0], sides[-1]
