"""Decoded frames to 8-bit SDR RGB."""

from __future__ import annotations

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

PQ, HLG = 16, 18  # transfer codes, as in ITU-T H.273
UNSPECIFIED, BT709, BT601, YCGCO, BT2020, BT2020_CONSTANT = 2, 1, 5, 8, 9, 10  # matrix codes
REFERENCE_WHITE_NITS = 203.0  # ITU-R BT.2408
KNEE = 0.6  # light below this share of reference white is kept as it is
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], dtype=np.float32)
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], dtype=np.float32
)
SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def to_rgb(
    frame: av.VideoFrame, width: int, height: int, reformatter: VideoReformatter, rough: bool = False
) -> np.ndarray:
    """Convert and scale a frame to uint8 (height, width, 3). A `rough` one is faster, and not for training."""
    hdr = frame.color_trc in (PQ, HLG)
    if frame.colorspace == UNSPECIFIED:  # guessed as players do
        frame.colorspace = BT2020 if hdr else BT709 if frame.width >= 1280 or frame.height > 576 else BT601
    if frame.colorspace == BT2020_CONSTANT:  # FFmpeg converts only its sibling, which differs in saturated colours
        frame.colorspace = BT2020
    if frame.colorspace == YCGCO:
        return from_ycgco(frame, width, height, reformatter)
    transparent = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    converted = reformatter.reformat(
        frame,
        width,
        height,
        "rgb48le" if hdr else "rgba" if transparent else "rgb24",
        interpolation=Interpolation.AREA if rough else SCALING,
        dst_color_range=ColorRange.JPEG,
        threads=1,
    )
    pixels = converted.to_ndarray()
    if hdr:
        return tone_map(pixels, frame.color_trc, wide_gamut=frame.color_primaries != BT709)
    return over_white(pixels) if transparent else pixels


def from_ycgco(frame: av.VideoFrame, width: int, height: int, reformatter: VideoReformatter) -> np.ndarray:
    """Convert a YCgCo frame. FFmpeg lacks this matrix, so it only scales the planes."""
    frame.colorspace = BT709
    scaled = reformatter.reformat(
        frame, width, height, "yuv444p", interpolation=SCALING, dst_color_range=ColorRange.JPEG, threads=1
    )
    frame.colorspace = YCGCO
    luma, green, orange = scaled.to_ndarray().astype(np.int16) - np.array([0, 128, 128])[:, None, None]
    rgb = np.stack([luma - green + orange, luma + green, luma - green - orange], axis=-1)
    return rgb.clip(0, 255).astype(np.uint8)


def over_white(rgba: np.ndarray) -> np.ndarray:
    alpha = rgba[..., 3:].astype(np.float32) / 255
    return (rgba[..., :3] * alpha + 255 * (1 - alpha)).round().astype(np.uint8)


def tone_map(pixels: np.ndarray, transfer: int, wide_gamut: bool) -> np.ndarray:
    """16-bit PQ or HLG to SDR. The curve is fixed, so a clip does not flicker; highlights keep their hue."""
    signal = pixels.astype(np.float32) / 65535
    light = (pq_to_nits(signal) if transfer == PQ else hlg_to_nits(signal)) / REFERENCE_WHITE_NITS
    if wide_gamut:
        light = np.maximum(light @ BT2020_TO_BT709.T, 0)
    peak = np.maximum(light.max(axis=-1, keepdims=True), KNEE)
    excess = (peak - KNEE) / (1 - KNEE)
    light *= (KNEE + (1 - KNEE) * excess / (1 + excess)) / peak
    return (255 * light ** (1 / 2.4)).round().astype(np.uint8)


def pq_to_nits(signal: np.ndarray) -> np.ndarray:
    root = signal ** (1 / 78.84375)
    return 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)


def hlg_to_nits(signal: np.ndarray) -> np.ndarray:
    """Convert HLG to nits, on the 1000-nit reference display of ITU-R BT.2100."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return 1000 * scene * (scene @ BT2020_LUMA)[..., None] ** 0.2
