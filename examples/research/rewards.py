"""Rewards for `nft.py`. Each gets a clip and its prompt, and returns a number that is higher for a better clip."""

import numpy as np

from h3core import Clip

RED, BACKGROUND = (230, 45, 40), (16, 18, 28)


def red_shape(clip: Clip, prompt: str) -> float:
    """For the miniature: the brightest pixels of each frame should be red, and most of the frame should be dark.

    The second part matters. A reward for redness alone is best met by a red smear, and the model finds that out.
    """
    pixels = clip.frames.reshape(len(clip.frames), -1, 3).astype(float)
    order = np.linalg.norm(pixels - BACKGROUND, axis=-1).argsort(axis=1)
    ranked, count = np.take_along_axis(pixels, order[..., None], axis=1), pixels.shape[1]
    shape_error = np.linalg.norm(ranked[:, -count // 20 :] - RED, axis=-1).mean()
    return float(-shape_error - 10 * np.linalg.norm(ranked[:, : count * 7 // 8] - BACKGROUND, axis=-1).mean())
