"""What a validation's health metrics say is wrong, with advice that fits the run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from h3core.trainers.components.base import Objective, Protection, protection_of

# docs/benchmarks.md has the runs that these limits separate.
LEAST_GAP = 0.7
MOST_GAP = 1.5
MOST_PRESERVED_GAP = 4.0  # where the blank prompt is preserved, the concept's prompt must move further from it
MOST_LEAK = 0.35
USUAL_GUIDANCE_SCALE = 4
GAPS = {"guidance_gap": "picture", "audio_guidance_gap": "sound"}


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


def damage_warnings(trainer: str, step: int, metrics: Mapping[str, float], protection: Protection) -> list[str]:
    """Write a warning for each metric that is past its limit."""
    warnings = []
    leak = metrics.get("prompt_leak", 0.0)
    if leak > MOST_LEAK:
        warnings.append(
            f"At step {step} the concept of trainer '{trainer}' leaks into other prompts: their predictions have moved "
            f"{leak:.0%} as far as those prompts move the base model. {leak_advice(protection)}"
        )
    for name, stream in GAPS.items():
        gap = metrics.get(name, 1.0)
        opening = f"At step {step} the model's {stream} responds to the prompts of trainer '{trainer}'"
        if gap < LEAST_GAP:
            warnings.append(
                f"{opening} only {gap:.0%} as strongly as the base model's. Its built-in guidance is wearing off, so "
                f"it may come out washed out and ignore the prompt. {weak_gap_advice(protection, stream)}"
            )
        elif gap > most_gap(protection):
            warnings.append(
                f"{opening} {gap:.1f} times as strongly as the base model's, so it may come out exaggerated. "
                f"{strong_gap_advice(protection)}"
            )
    return warnings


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
