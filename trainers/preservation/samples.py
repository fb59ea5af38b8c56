"""Which of a trainer's samples are held to the base, and what takes their place."""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from h3core.data.dataset import Sample
from h3core.data.items import Item
from h3core.data.scan.captions import BLANK, trigger_pattern
from h3core.files import derive_seed
from h3core.trainers.preservation.builtin import BUILTIN_PROMPTS
from h3core.trainers.preservation.config import PreservationConfig
from h3core.trainers.shared import SharedModules

MOST_CLASS_CAPTIONS = 16  # where each costs a generated clip
# The guidance gap is a prediction's distance from the blank prompt's, so that is held too: in every third sample.
BLANK_INTERVAL = 3

T = TypeVar("T")


def spread(values: Sequence[T], most: int) -> list[T]:
    """Up to `most` of them, evenly spaced."""
    count = min(most, len(values))
    return [values[index * len(values) // count] for index in range(count)]


def held_prompts(config: PreservationConfig, items: Sequence[Item]) -> list[str]:
    """The user's own prompts, the items' captions with the class word, and the built-in list, as the config asks."""
    if not config.preserved_share:
        return []
    prompts = list(config.preservation_prompts)
    if config.preservation_class_word and config.trigger_word:
        pattern, word = trigger_pattern(config.trigger_word), config.preservation_class_word
        captions = list(dict.fromkeys(caption for item in items for caption in item.captions))
        if config.generates_clips:
            captions = spread(captions, MOST_CLASS_CAPTIONS)
        prompts += [word.join(pattern.split(caption)) for caption in captions]
    if config.uses_builtin_prompts:
        prompts += BUILTIN_PROMPTS
    return list(dict.fromkeys(prompts))


def usual_shape(items: Sequence[Item]) -> tuple[int, int, int]:
    """The commonest frames, height and width, which generated clips have too. Sound alone counts only by itself."""
    pictures = [item for item in items if item.has_video] or items
    shapes = Counter((item.cut.num_frames, item.cut.height, item.cut.width) for item in pictures)
    return shapes.most_common(1)[0][0]


class Preservation:
    """Swaps a share of a trainer's samples for ones under other prompts, which `apply_objectives` holds to the base.

    `clips` has the cache entry of each prompt's generated clip. Without them a sample keeps its own latents.
    """

    def __init__(
        self, config: PreservationConfig, prompts: Sequence[str], clips: Sequence[str], shared: SharedModules
    ) -> None:
        self.share, self.seed = config.preserved_share, config.seed
        self.prompts, self.clips, self.shared = prompts, clips, shared

    def swap(self, sample: Sample, position: int) -> Sample:
        """The sample to train at `position` in the trainer's stream. The held ones are evenly spaced."""
        held_before = math.floor(position * self.share)
        if math.floor((position + 1) * self.share) == held_before:
            return sample
        epoch, place = divmod(held_before, len(self.prompts))
        order = random.Random(derive_seed(self.seed, "preservation", epoch))
        index = order.sample(range(len(self.prompts)), len(self.prompts))[place]
        caption = BLANK if (held_before + 1) % BLANK_INTERVAL == 0 else self.prompts[index]
        held = replace(under_prompt(sample, caption, self.shared), preserved=True)
        if not self.clips:
            return held
        latents = self.shared.cache.read(self.clips[index])
        return replace(held, file="a clip that the base generated", video=latents["video"], audio=latents["audio"])


def under_prompt(sample: Sample, prompt: str, shared: SharedModules) -> Sample:
    """The sample's latents under another prompt, without its conditions and its mask."""
    text, blank = shared.text(prompt), shared.text(BLANK)
    return replace(sample, caption=prompt, text=text, blank=blank, conditions=(), mask=None, keyframed=None)
