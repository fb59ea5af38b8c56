"""Which of a trainer's samples are held to the base, and what takes their place."""

from __future__ import annotations

import logging
import math
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from h3core.data.dataset import Sample
from h3core.data.items import Item
from h3core.data.scan.captions import BLANK, trigger_pattern
from h3core.errors import ConfigError
from h3core.files import derive_seed
from h3core.trainers.preservation.builtin import BUILTIN_PROMPTS
from h3core.trainers.preservation.config import PreservationConfig
from h3core.trainers.shared import SharedModules

logger = logging.getLogger(__name__)

GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread over [0, 1) most evenly
CHECKED_GROUPS = 256
MOST_CLASS_CAPTIONS = 16  # where each costs a generated clip
# The guidance gap is a prediction's distance from the blank prompt's, so that is held too: in every third sample.
BLANK_INTERVAL = 3

T = TypeVar("T")


def spread(values: Sequence[T], most: int) -> list[T]:
    """Up to `most` of them, evenly spaced."""
    count = min(most, len(values))
    return [values[index * len(values) // count] for index in range(count)]


def triggers_beside(config: Any, trainers: Sequence[Any]) -> list[str]:
    """Collect the trigger words of the trainers that train the same weights as this one."""
    own = set(config.attn_config.adapters or ())
    sharing = (other for other in trainers if not own or own & set(other.attn_config.adapters or ()))
    return [other.trigger_word for other in sharing if other.trigger_word]


def held_prompts(config: PreservationConfig, items: Sequence[Item], triggers: Sequence[str] = ()) -> list[str]:
    """Collect the user's own prompts, the captions with the class word and the built-in list, as the config asks.

    Those with the trainer's trigger word or one of `triggers` are left out: they would train it back to the base.
    """
    if not config.preserved_share:
        return []
    prompts = list(config.preservation_prompts)
    if config.preservation_class_word and config.trigger_word:
        pattern, word = trigger_pattern(config.trigger_word), config.preservation_class_word
        captions = list(dict.fromkeys(caption for item in items for caption in item.captions))
        if config.generates_clips:
            captions = spread(captions, MOST_CLASS_CAPTIONS)
        prompts += [word.join(pattern.split(caption)) for caption in captions]
    patterns = [trigger_pattern(word) for word in dict.fromkeys([config.trigger_word, *triggers]) if word]
    clashing = [prompt for prompt in prompts if any(pattern.search(prompt) for pattern in patterns)]
    if clashing:
        problem = "have a trigger word of this run, and are not preserved"
        logger.warning("%d prompt(s) %s, such as %.200r.", len(clashing), problem, clashing[0])
        prompts = [prompt for prompt in prompts if prompt not in clashing]
    if config.uses_builtin_prompts:
        in_any_case = [re.compile(pattern.pattern, re.IGNORECASE) for pattern in patterns]
        prompts += [prompt for prompt in BUILTIN_PROMPTS if not any(word.search(prompt) for word in in_any_case)]
    if not prompts and (items or not config.preservation_class_word):
        fix = "Give preservation_prompts without it, or choose a rarer word."
        raise ConfigError("trigger_word", f"every prompt to preserve has a trigger word in it. {fix}")
    return list(dict.fromkeys(prompts))


def usual_shape(items: Sequence[Item]) -> tuple[int, int, int]:
    """The commonest frames, height and width, which generated clips have too. Sound alone counts only by itself."""
    pictures = [item for item in items if item.has_video] or items
    shapes = Counter((item.cut.num_frames, item.cut.height, item.cut.width) for item in pictures)
    return shapes.most_common(1)[0][0]


def swap_number(position: int, share: float, shift: float = 0) -> int | None:
    """Count the swaps before this position, if its own sample is swapped. They are evenly spaced."""
    before = math.floor(position * share + shift)
    return before if math.floor((position + 1) * share + shift) > before else None


def starves(share: float, group_size: int) -> bool:
    """Whether evenly spaced swaps keep hitting the same member of each group, so that it gets under half its turns."""
    for member in range(group_size):
        positions = range(member, CHECKED_GROUPS * group_size, group_size)
        trained = sum(swap_number(position, share) is None for position in positions)
        if trained < (1 - share) * CHECKED_GROUPS / 2:
            return True
    return False


class Preservation:
    """Swaps a share of a trainer's samples for ones under other prompts, which `apply_objectives` holds to the base.

    `clips` has the cache entry of each prompt's generated clip. Without them a sample keeps its own latents.
    `groups` are the runs of items that stay together when an epoch is shuffled.
    """

    def __init__(
        self,
        config: PreservationConfig,
        prompts: Sequence[str],
        clips: Sequence[str],
        shared: SharedModules,
        groups: Sequence[Sequence[int]] = (),
    ) -> None:
        self.share, self.seed = config.preserved_share, config.seed
        self.prompts, self.clips, self.shared = prompts, clips, shared
        self.epoch_length = sum(map(len, groups))
        self.shifts = starves(self.share, math.gcd(*map(len, groups)))

    def swap(self, sample: Sample, position: int) -> Sample:
        """The sample to train at `position` in the trainer's stream. The held ones are evenly spaced."""
        shift = position // self.epoch_length * GOLDEN_RATIO % 1 if self.shifts else 0
        held_before = swap_number(position, self.share, shift)
        if held_before is None:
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
