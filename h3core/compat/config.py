"""Released members of a trainer's config."""

from __future__ import annotations

from typing import Any


class ReleasedPreservationMembers:
    """What a config told of preservation. The component's `needs` and `protection` tell it now."""

    def preservation_keys(self) -> list[str]:
        names = ("share", "weight", "prompts", "class_word", "builtin_prompts", "latents", "num_inference_steps")
        return [key for name in names if getattr(self, key := f"preservation_{name}") not in (None, [])]

    @property
    def preserved_share(self: Any) -> float:
        return float(sum(component.share for component in self.preservation_from_keys()))

    @property
    def uses_builtin_prompts(self: Any) -> bool:
        return all(component.builtin_prompts for component in self.preservation_from_keys())

    @property
    def generates_clips(self: Any) -> bool:
        return any(component.protection.generates_clips for component in self.preservation_from_keys())
