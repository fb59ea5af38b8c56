"""The audio anchor, and a trainer's key for it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from h3core.config.schema import setting
from h3core.errors import ConfigError
from h3core.trainers.components import Component, Consult, Example, Protection, StepNeeds
from h3core.trainers.components.config import ComponentKeys


@dataclass(frozen=True)
class AudioAnchor(Component):
    """Where the sound has no loss, train it toward the frozen base's prediction, so that it does not drift."""

    weight: float = 1.0

    key = "audio_anchor_weight"
    needs = StepNeeds(no_grad_passes=1, base=True)
    protection = Protection(has_audio_anchor=True)

    def __post_init__(self) -> None:
        if self.weight < 0:
            raise ConfigError("weight", f"must be at least 0, got {self.weight}.")

    def __call__(self, noised: Example, consult: Consult) -> Example:
        base = consult(noised, base=True, wanted=not (noised.audio.weight or noised.audio.is_final))
        if base is None:
            return noised
        anchored = replace(noised.audio.toward(base[1]), weight=self.weight, name="audio_anchor", is_final=True)
        return noised._replace(audio=anchored)


@dataclass(kw_only=True)
class AudioAnchorKeys(ComponentKeys):
    audio_anchor_weight: float = setting(
        0.0, "The weight of a loss that keeps the sound like the frozen base's, where it has no other loss.", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_replaced(AudioAnchor, {"audio_anchor_weight": (0,)})

    def audio_anchor_from_keys(self) -> list[AudioAnchor]:
        """Build the anchor, if its key asks for it."""
        return [AudioAnchor(self.audio_anchor_weight)] if self.audio_anchor_weight else []
