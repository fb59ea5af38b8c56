"""What a validation's health metrics say is wrong, with advice that fits the run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from h3core.trainers.components.base import Objective, Protection, protection_of

# docs/benchmarks.md has the runs that these limits separate.
LEAST_GAP = 0.7
MOST_GAP = 1.5
MOST_PRESERVED_GAP = 4.0  # where the blank prompt is preserved, the concept's prompt must move further from it
MOST_LEAK = 0.35
USUAL_GUIDANCE_SCALE = 4
GAPS = {"guidance_gap": "picture", "audio_guidance_gap": "sound"}
CLASS_DATASET = "regularisation/"  # how the name of such a trainer starts in the metrics
LOSS_RATIO = "loss_ratio"
LOST_GAP = 0.1
RUINED_RATIO = 2.0
RUINED_RATIO_WITH_DAMAGE = 1.25
HEALTH_METRICS = ("held_out_", "training_data_", "prompt_leak", "audio_drift", "likeness", LOSS_RATIO, *GAPS)


class Concern(NamedTuple):
    """A warning, under a title that all warnings of its kind share."""

    title: str
    text: str


def protection_in_run(own: Iterable[Objective], others: Iterable[Objective]) -> Protection:
    """Combine a trainer's own protection with that of the whole run, since other prompts are kept for all trainers."""
    run = protection_of(others)
    shared = {name: getattr(run, name) for name in ("preserves", "generates_clips", "has_class_dataset")}
    return replace(protection_of(own), **shared)


def keeps_other_prompts(protection: Protection) -> bool:
    return protection.preserves or protection.has_class_dataset


def most_gap(protection: Protection) -> float:
    return MOST_PRESERVED_GAP if keeps_other_prompts(protection) else MOST_GAP


def limits(metric: str, protection: Protection) -> list[float]:
    """List the values of a metric past which there is a warning."""
    if metric in GAPS:
        return [LEAST_GAP, most_gap(protection)]
    return [MOST_LEAK] if metric == "prompt_leak" else []


def damage(metrics: Mapping[str, float], protection: Protection) -> float:
    """The worst metric's distance from the base's value, where 1 is the distance at which it is warned of."""
    amounts = [metrics.get("prompt_leak", 0.0) / MOST_LEAK]
    for name in GAPS.keys() & metrics.keys():
        amounts += [(1 - metrics[name]) / (1 - LEAST_GAP), (metrics[name] - 1) / (most_gap(protection) - 1)]
    return max(amounts)


def has_health(metrics: Iterable[str]) -> bool:
    """Whether any of these names is one of the health report's. A trainer's own metrics say nothing of damage."""
    return any(name.startswith(HEALTH_METRICS) for name in metrics)


def why_ruined(trainer: str, metrics: Mapping[str, float], protection: Protection) -> str | None:
    """Say why a step with these metrics is of no use at all. A step that only has warnings may still be."""
    if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
        others = f" and {len(broken) - 1} more" * (len(broken) > 1)
        return f"the metrics of trainer '{trainer}' are not finite ({broken[0]}{others})"
    # A class dataset's loss may rise while the concept is learned.
    ratio = 1.0 if trainer.startswith(CLASS_DATASET) else metrics.get(LOSS_RATIO, 1.0)
    if ratio > (RUINED_RATIO_WITH_DAMAGE if damage(metrics, protection) > 1 else RUINED_RATIO):
        return f"the loss of trainer '{trainer}' is {ratio:.3g} times that of the base model"
    # A LoRA that follows its guides may rightly ignore the prompt, but then its loss has fallen.
    if ratio >= 1 and (gap := metrics.get("guidance_gap", 1.0)) < LOST_GAP:
        return f"the picture of trainer '{trainer}' hardly follows the prompt ({gap:.0%}), and its loss has not fallen"
    return None


def damage_warnings(trainer: str, step: int, metrics: Mapping[str, float], protection: Protection) -> list[str]:
    return [concern.text for concern in damage_concerns(trainer, step, metrics, protection)]


def damage_concerns(trainer: str, step: int, metrics: Mapping[str, float], protection: Protection) -> list[Concern]:
    """Write a warning for each metric that is past its limit."""
    concerns = []
    if reason := why_ruined(trainer, metrics, protection):
        concerns.append(Concern("The model is ruined", f"At step {step} {reason}, so the model is ruined. {advice()}"))
    metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
    leak = metrics.get("prompt_leak", 0.0)
    if leak > MOST_LEAK:
        text = (
            f"At step {step} the concept of trainer '{trainer}' leaks into other prompts: their predictions have moved "
            f"{leak:.0%} as far as those prompts move the base model. {leak_advice(protection)}"
        )
        concerns.append(Concern("The concept leaks into other prompts", text))
    for name, stream in GAPS.items():
        gap = metrics.get(name, 1.0)
        opening = f"At step {step} the model's {stream} responds to the prompts of trainer '{trainer}'"
        if gap < LEAST_GAP:
            text = (
                f"{opening} only {gap:.0%} as strongly as the base model's. Its built-in guidance is wearing off, so "
                f"it may come out washed out and ignore the prompt. {weak_gap_advice(protection, stream)}"
            )
            concerns.append(Concern("The model follows prompts too weakly", text))
        elif gap > most_gap(protection):
            text = (
                f"{opening} {gap:.1f} times as strongly as the base model's, so it may come out exaggerated. "
                f"{strong_gap_advice(protection)}"
            )
            concerns.append(Concern("The model follows prompts too strongly", text))
    return concerns


def leak_advice(protection: Protection) -> str:
    if protection.preserves and not protection.generates_clips:
        return advice("set preservation_latents to generated")
    if protection.preserves:
        return advice("raise preservation_weight", "add preservation_prompts like those that changed")
    if protection.has_class_dataset:
        return advice("raise the class dataset's loss_weight", "make that dataset more varied")
    return advice("turn preservation on, with preservation_share: 0.375")


def weak_gap_advice(protection: Protection, stream: str) -> str:
    fixes = []
    if stream == "sound" and not (protection.trains_sound or protection.has_audio_anchor):
        fixes.append("set audio_anchor_weight to 1")
    # A higher scale overshoots where the model is preserved on real clips.
    safe_scale = 2 if keeps_other_prompts(protection) and not protection.generates_clips else USUAL_GUIDANCE_SCALE
    if protection.guidance_scale < safe_scale:
        fixes.append(f"raise guidance_loss_scale from {protection.guidance_scale:g} to {safe_scale}")
    if not protection.preserves:
        fixes.append("turn preservation on, with preservation_share: 0.375")
    return advice(*fixes)


def strong_gap_advice(protection: Protection) -> str:
    if protection.guidance_from_base:
        return advice("set guidance_loss_source to live")
    if protection.guidance_scale > 1:
        return advice(f"lower guidance_loss_scale from {protection.guidance_scale:g}")
    return advice()


def advice(*fixes: str) -> str:
    *first, last = (*fixes, "lower the learning rate")
    return f"Use an earlier step, or train again and {', '.join(first)}{' or ' if first else ''}{last}."
