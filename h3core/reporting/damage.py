"""What a validation's health metrics say is wrong, with advice that fits the run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

# docs/benchmarks.md has the runs that these limits separate.
LEAST_GAP = 0.7
MOST_GAP = 1.5
MOST_HELD_GAP = 4.0  # where the blank prompt is held in place, the concept's prompt must move further from it
MOST_LEAK = 0.35
USUAL_GUIDANCE_SCALE = 4
GAPS = {"guidance_gap": "picture", "audio_guidance_gap": "sound"}


@dataclass(frozen=True, kw_only=True)
class Protection:
    """What a trainer, and the run around it, already do against damage."""

    guidance_scale: float = 1.0
    guidance_from_base: bool = False
    preserved_share: float = 0.0
    generates_clips: bool = False
    has_class_dataset: bool = False
    has_audio_anchor: bool = False
    trains_sound: bool = True

    @property
    def holds_other_prompts(self) -> bool:
        return bool(self.preserved_share) or self.has_class_dataset

    def limits(self, metric: str) -> tuple[float | None, float | None]:
        """The lowest and the highest value of a metric that give no warning."""
        if metric in GAPS:
            return LEAST_GAP, MOST_HELD_GAP if self.holds_other_prompts else MOST_GAP
        return None, MOST_LEAK if metric == "prompt_leak" else None


def damage(metrics: Mapping[str, float], protection: Protection) -> float:
    """The worst metric's distance from the base's value, where 1 is the distance at which it is warned of."""
    amounts = [metrics.get("prompt_leak", 0.0) / MOST_LEAK]
    for name in GAPS.keys() & metrics.keys():
        least, most = protection.limits(name)
        assert least is not None
        assert most is not None
        amounts += [(1 - metrics[name]) / (1 - least), (metrics[name] - 1) / (most - 1)]
    return max(amounts)


def damage_warnings(trainer: str, step: int, metrics: Mapping[str, float], protection: Protection) -> list[str]:
    """One for each metric that is past its limit."""
    warnings = []
    leak = metrics.get("prompt_leak", 0.0)
    if leak > MOST_LEAK:
        warnings.append(
            f"At step {step} the concept of trainer '{trainer}' leaks into other prompts: their predictions have moved "
            f"{leak:.0%} as far as those prompts move the base model. {leak_advice(protection)}"
        )
    for name, stream in GAPS.items():
        gap, (least, most) = metrics.get(name, 1.0), protection.limits(name)
        opening = f"At step {step} the model's {stream} responds to the prompts of trainer '{trainer}'"
        if least is not None and gap < least:
            warnings.append(
                f"{opening} only {gap:.0%} as strongly as the base model's. Its built-in guidance is wearing off, so "
                f"it may come out washed out and ignore the prompt. {weak_gap_advice(protection, stream)}"
            )
        elif most is not None and gap > most:
            warnings.append(
                f"{opening} {gap:.1f} times as strongly as the base model's, so it may come out exaggerated. "
                f"{strong_gap_advice(protection)}"
            )
    return warnings


def leak_advice(protection: Protection) -> str:
    if protection.preserved_share and not protection.generates_clips:
        return advice("set preservation_latents to generated")
    if protection.preserved_share:
        return advice("raise preservation_weight", "add preservation_prompts like those that changed")
    if protection.has_class_dataset:
        return advice("raise the class dataset's loss_weight", "make that dataset more varied")
    return advice("turn preservation on, with preservation_share: 0.375")


def weak_gap_advice(protection: Protection, stream: str) -> str:
    mends = []
    if stream == "sound" and not (protection.trains_sound or protection.has_audio_anchor):
        mends.append("set audio_anchor_weight to 1")
    # A higher scale overshoots where the base holds the model on real clips.
    safe_scale = 2 if protection.holds_other_prompts and not protection.generates_clips else USUAL_GUIDANCE_SCALE
    if protection.guidance_scale < safe_scale:
        mends.append(f"raise guidance_loss_scale from {protection.guidance_scale:g} to {safe_scale}")
    if not protection.preserved_share:
        mends.append("turn preservation on, with preservation_share: 0.375")
    return advice(*mends)


def strong_gap_advice(protection: Protection) -> str:
    if protection.guidance_from_base:
        return advice("set guidance_loss_source to live")
    if protection.guidance_scale > 1:
        return advice(f"lower guidance_loss_scale from {protection.guidance_scale:g}")
    return advice()


def advice(*mends: str) -> str:
    *first, last = (*mends, "lower the learning rate")
    return f"Take an earlier step, or train again and {', '.join(first)}{' or ' if first else ''}{last}."
