"""A trainer's `preservation_` keys."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal

from h3core.config.schema import setting, under
from h3core.data.config import DataConfig
from h3core.data.scan.captions import MAX_CAPTION_CHARACTERS, trigger_pattern
from h3core.errors import ConfigError

USUAL_SHARE = 0.375
USUAL_WEIGHT = 2.0  # their errors start at zero, and stay far below the data's
USUAL_INFERENCE_STEPS = 12
MOST_PROMPTS = 1000


@dataclass(kw_only=True)
class PreservationConfig(DataConfig):
    """Any of these keys turns preservation on."""

    preservation_share: float | None = setting(
        None,
        "The share of samples that are held to the frozen base under other prompts. "
        f"Default: {USUAL_SHARE} if another `preservation_` key is set, and else 0.",
        least=0,
        most=0.9,
    )
    preservation_weight: float | None = setting(None, f"Multiplies their loss. Default: {USUAL_WEIGHT:g}.", above=0)
    preservation_prompts: list[str] = setting(list, f"Prompts that must not change. At most {MOST_PROMPTS:,}.")
    preservation_class_word: str | None = setting(
        None, "Also hold the captions, with this in place of the trigger word: `a woman`."
    )
    preservation_builtin_prompts: bool | None = setting(
        None, "Also hold a varied list in H3's format. Default: only without the two keys above."
    )
    preservation_latents: Literal["generated", "own"] | None = setting(
        None, "Hold them on clips that the base generates once (the default), or on the training clips."
    )
    preservation_num_inference_steps: int | None = setting(
        None, f"For generating those clips. Default: {USUAL_INFERENCE_STEPS}.", least=2, most=10_000
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        with under("preservation_prompts"):
            check_other_prompts(self.preservation_prompts, self.trigger_word)
        if self.preservation_class_word is not None:
            if not self.trigger_word:
                raise ConfigError("preservation_class_word", "replaces the trigger word. Set trigger_word too.")
            with under("preservation_class_word"):
                check_other_prompt(self.preservation_class_word, self.trigger_word)
        if not self.preserved_share:
            return
        if self.task == "ref2va":
            problem = "holds prompts without references, which ref2va never gets. Use a class dataset instead."
            raise ConfigError(self.preservation_keys()[0], problem)
        if not (self.preservation_prompts or self.preservation_class_word or self.uses_builtin_prompts):
            mend = "Give preservation_prompts, or set preservation_share to 0."
            raise ConfigError("preservation_builtin_prompts", f"is false, which leaves no prompt to hold. {mend}")
        if self.preservation_num_inference_steps and not self.generates_clips:
            raise ConfigError("preservation_num_inference_steps", "has no effect with preservation_latents: own.")

    def preservation_keys(self) -> list[str]:
        """The `preservation_` keys that are set."""
        names = (field.name for field in fields(PreservationConfig) if field.name.startswith("preservation_"))
        return [name for name in names if getattr(self, name) not in (None, [])]

    @property
    def preserved_share(self) -> float:
        """The share of samples that are held to the base; 0 if preservation is off."""
        if self.preservation_share is not None:
            return self.preservation_share
        return USUAL_SHARE if self.preservation_keys() else 0.0

    @property
    def uses_builtin_prompts(self) -> bool:
        """Whether the built-in list is among the held prompts."""
        if self.preservation_builtin_prompts is not None:
            return self.preservation_builtin_prompts
        return not (self.preservation_prompts or self.preservation_class_word)

    @property
    def generates_clips(self) -> bool:
        """Whether the base generates a clip for each held prompt."""
        return bool(self.preserved_share) and self.preservation_latents != "own"


def check_other_prompts(prompts: list[str], trigger: str | None) -> None:
    """Refuse a list that cannot stand for what lies outside the concept."""
    if len(prompts) > MOST_PROMPTS:
        raise ConfigError("", f"has {len(prompts):,} prompts, over the limit of {MOST_PROMPTS:,}. Remove some.")
    for index, prompt in enumerate(prompts):
        with under(index):
            check_other_prompt(prompt, trigger)


def check_other_prompt(prompt: str, trigger: str | None) -> None:
    if not prompt.strip():
        raise ConfigError("", "is empty. Write one, or remove it.")
    if len(prompt) > MAX_CAPTION_CHARACTERS:
        raise ConfigError("", f"has {len(prompt):,} characters, over the limit of {MAX_CAPTION_CHARACTERS:,}.")
    if "[trigger]" in prompt or (trigger and trigger_pattern(trigger).search(prompt)):
        raise ConfigError("", "holds the trigger word, but must be without the concept. Take the word out.")
