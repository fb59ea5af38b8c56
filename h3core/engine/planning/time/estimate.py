"""How long a run takes, as `plan` and `train` state it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from h3core.engine.planning.time.cards import Speed

MOST_VALIDATION = 0.2  # of a run's time, before it is warned of
ASSUMED_FILES = 100  # in a dataset that is not here to be counted


class Hours(NamedTuple):
    training: float
    validation: float
    encoding: float
    generation: float = 0.0  # of clips, by the base


@dataclass(frozen=True)
class RunTime:
    """How long a run takes. Each pair of numbers is for the card's fastest and its slowest speed."""

    speed: Speed
    step_seconds: tuple[float, float]
    hours: tuple[Hours, Hours] | None  # None for a job without a config, which has no length
    counted: bool = True  # whether every dataset's size is known
    most_hours: float | None = None  # the run's `max_train_hours`

    @property
    def validation_share(self) -> float:
        return max((hours.validation / sum(hours) for hours in self.hours or ()), default=0.0)

    def warning(self) -> str | None:
        if self.validation_share <= MOST_VALIDATION:
            return None
        return (
            f"Validation takes {self.validation_share:.0%} of this run's time. Raise validation_interval, or lower "
            "the number of prompts and seeds, validation_num_inference_steps or health_samples."
        )

    def to_dict(self) -> dict[str, Any]:
        values: dict[str, Any] = {"step_seconds": list(self.step_seconds)}
        values |= {"time_source": "measured" if self.speed.measured else "estimate", "gpu": self.speed.card}
        if self.hours:
            values |= {f"{part}_hours": [getattr(hours, part) for hours in self.hours] for part in Hours._fields}
            values |= {"run_hours": list(map(sum, self.hours)), "validation_share": self.validation_share}
        return values

    def __str__(self) -> str:
        source = "from one block measured" if self.speed.measured else "an estimate from the peak rates"
        lines = [f"Time on the {self.speed.card}, {source}: {span(*self.step_seconds)} s a step"]
        if self.hours:
            fast, slow = self.hours
            parts = ", ".join(
                f"{span(*pair)} {name}" for name, *pair in zip(Hours._fields[:-1], fast, slow, strict=False)
            )
            assumed = "" if self.counted else f" of an assumed {ASSUMED_FILES} files"
            lines.append(f"  {span(sum(fast), sum(slow))} hours in all: {parts}{assumed}")
            if slow.generation:
                lines[-1] += f", {span(fast.generation, slow.generation)} generating clips"
            if self.most_hours and sum(slow) > self.most_hours:
                lines.append(f"  max_train_hours ends it after {self.most_hours:g}, with fewer steps if necessary")
        return "\n".join(lines)


def span(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys(f"{value:.0f}" if value >= 10 else f"{value:.2g}" for value in (low, high)))
