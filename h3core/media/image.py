"""Read a still as a viewer shows it."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps

from h3core.errors import DataError
from h3core.media.clip import Cut
from h3core.media.colour import over_white
from h3core.media.container import MAX_SIDE, check_frame_size
from h3core.media.framing import Framing
from h3core.media.video import Picture

FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "AVIF", "HEIF")

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=FORMATS)
        with image:
            check_frame_size(*image.size)
            if image.format in ("PNG", "WEBP") and getattr(image, "is_animated", False):
                raise DataError(f"it is an animated {image.format}; convert it to MP4 or GIF")
            yield image
    except Image.DecompressionBombError:
        raise DataError(f"it is over the limit of {MAX_SIDE} pixels a side; scale it down") from None
    except (OSError, EOFError, RuntimeError, SyntaxError, ValueError, ImageCms.PyCMSError) as error:
        raise DataError(f"it cannot be read as an image ({error}); save it again as PNG or JPEG") from None


def probe_image(path: Path) -> Picture:
    with open_image(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        turned = turned and image.format != "TIFF"  # Pillow gives its size as shown
        return Picture(*(image.size[::-1] if turned else image.size))


def is_opaque(path: Path) -> bool:
    with open_image(path) as image:
        return not image.has_transparency_data or np.asarray(image.convert("RGBA"))[..., 3].min() == 255


def has_16_bit_colour_key(path: Path) -> bool:
    with open_image(path) as image:
        return image.mode.startswith("I") and "transparency" in image.info


def read_image(path: Path, cut: Cut) -> np.ndarray:
    """Read a still as uint8 (1, height, width, 3) in sRGB, with white behind anything transparent."""
    with open_image(path) as opened:
        image = to_srgb(ImageOps.exif_transpose(opened))
    framing = Framing(image.width, image.height, cut)
    return np.array(framing.finish(np.asarray(image.resize(framing.size, Image.Resampling.BICUBIC)))[None])


def to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it
        levels = np.asarray(image)
        levels = np.where(levels == image.info.get("transparency", -1), 65535, levels)
        image = Image.fromarray((levels / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.fromarray(over_white(np.asarray(image.convert("RGBA"))))
    if profile and profile[16:20].strip() == image.mode.encode():  # the profile's colour space: RGB or CMYK
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        image = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image.convert("RGB")
