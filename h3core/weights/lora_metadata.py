"""The metadata of a LoRA's file: our own entry, and the keys that LoRA managers read."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

EXPORT_VERSION = 1
BASE_MODEL_VERSION = "minimax_h3"  # as ai-toolkit writes it
MOST_GUESSED_WORDS = 8
MANAGER_KEYS = {  # for those of our `training` entry
    "rank": "ss_network_dim",
    "alpha": "ss_network_alpha",
    "learning_rate": "ss_learning_rate",
    "optimizer": "ss_optimizer",
    "lr_scheduler": "ss_lr_scheduler",
    "seed": "ss_seed",
}


def own_metadata(about: Mapping[str, Any]) -> dict[str, str]:
    return {"h3core": json.dumps({"format_version": EXPORT_VERSION, **about})}


def lora_metadata(about: Mapping[str, Any]) -> dict[str, str]:
    """Add the managers' keys to our own entry. `about` may come from somebody else's file, with anything in it."""
    training, counts = (
        part if isinstance(part := about.get(key), dict) else {} for key in ("training", "trigger_counts")
    )
    metadata = {"ss_base_model_version": BASE_MODEL_VERSION}
    metadata |= {key: str(training[name]) for name, key in MANAGER_KEYS.items() if name in training}
    if "step" in about:
        metadata["ss_steps"] = str(about["step"])
    if words := trigger_words_in(about):
        # The outer key is meant to be a folder's name, which is nobody's business. A word of unknown count occurs once.
        metadata["ss_tag_frequency"] = json.dumps({"dataset": {word: counts.get(word, 1) for word in words}})
    return metadata | own_metadata(about)


def trigger_words_in(about: Mapping[str, Any]) -> list[str]:
    words = about.get("trigger_words")
    return [word for word in words if isinstance(word, str)] if isinstance(words, list) else []


def trigger_words_of(about: Mapping[str, Any], metadata: Mapping[str, str]) -> list[str]:
    """Find the trigger words of any trainer's file. Some list all tags of their captions; the most frequent count."""
    if "trigger_words" in about:
        return trigger_words_in(about)
    if phrase := metadata.get("modelspec.trigger_phrase"):
        return [phrase]
    try:
        folders = json.loads(metadata.get("ss_tag_frequency", "{}")).values()
        words = [
            word.strip()
            for tags in folders
            for most in [max(tags.values(), default=0)]
            for word in tags
            if tags[word] == most
        ]
    except (ValueError, TypeError, AttributeError, RecursionError):  # it is only a hint
        return []
    return list(dict.fromkeys(words))[:MOST_GUESSED_WORDS]
