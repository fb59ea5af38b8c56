"""Rewards for `nft.py`. Each gets a clip and its prompt, and returns a number that is higher for a better clip."""

from h3core import Clip


def redness(clip: Clip, prompt: str) -> float:
    """A reward for the miniature: how much redder than green and blue the clip is."""
    red, green, blue = clip.frames.mean(axis=(0, 1, 2))
    return float(red - (green + blue) / 2)
