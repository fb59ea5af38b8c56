"""What tuning measured and chose. It is stored as JSON, printed, and applied to a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, get_args

import torch

from h3core.custom_modules.memory.quantization import Int8Products, set_int8_products
from h3core.custom_modules.processors.attention import DenseAttention, is_auto
from h3core.errors import CheckpointError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Setting:
    """One candidate. A `backend` of None is the processor's own, which under `auto` is torch's default."""

    backend: str | None = None
    int8_products: Int8Products = "none"

    def __str__(self) -> str:
        return f"{self.backend or 'default'} attention, int8 products {self.int8_products}"


@dataclass(frozen=True)
class Timing:
    """Seconds of one block, not compiled."""

    forward: float
    forward_backward: float  # recomputation included
    new_length: float = 0.0  # more, the first time that it meets a sequence length


@dataclass(frozen=True)
class Trial:
    """A candidate's timing, or why it cannot be used."""

    setting: Setting
    timing: Timing | None = None
    problem: str | None = None

    def __str__(self) -> str:
        if self.timing is None:
            return f"{self.setting}: not used, {self.problem}"
        return (
            f"{self.setting}: {1000 * self.timing.forward:.1f} ms forward, "
            f"{1000 * self.timing.forward_backward:.1f} ms with backward, {self.timing.new_length:.2f} s per new length"
        )


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The trials of block `block_index` on `rows` rows, and the `chosen` one. `key` is its job's."""

    key: str
    device: str
    block_index: int
    rows: int
    keep: str
    trials: tuple[Trial, ...]
    chosen: Setting

    @property
    def timing(self) -> Timing:
        """The block's seconds with the chosen setting."""
        (timing,) = (trial.timing for trial in self.trials if trial.setting == self.chosen and trial.timing)
        return timing

    def apply(self, model: torch.nn.Module) -> None:
        """Give the chosen kernel to the installed processors with `backend: auto`, and set the int8 products."""
        DenseAttention(self.chosen.backend)  # raises if that kernel has been uninstalled since
        set_backend(model, self.chosen.backend)
        set_int8_products(model, self.chosen.int8_products)

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Tuning:
        """Read what `to_dict` gave. Raises CheckpointError for anything else."""
        try:
            fields = dict(values)
            version = fields.pop("format_version")
            if version != FORMAT_VERSION:
                raise ValueError(f"its format is {version!r}, not {FORMAT_VERSION}")
            fields["chosen"] = Setting(**fields["chosen"])
            fields["trials"] = tuple(
                Trial(Setting(**trial["setting"]), trial["timing"] and Timing(**trial["timing"]), trial["problem"])
                for trial in fields["trials"]
            )
            record = cls(**fields)
            if record.chosen.int8_products not in get_args(Int8Products) or not record.timing.forward_backward > 0:
                raise ValueError(f"its choice, {record.chosen}, is not valid")
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"A tuning record cannot be read ({error!r}). Delete it to measure again.") from None
        return record

    def __str__(self) -> str:
        lines = [f"Timed on {self.device}: one block, {self.rows:,} rows, keep {self.keep}"]
        for trial in self.trials:
            lines.append(f"  {trial} (chosen)" if trial.setting == self.chosen else f"  {trial}")
        return "\n".join(lines)


def set_backend(model: torch.nn.Module, backend: str | None) -> None:
    for module in model.modules():
        if is_auto(module):
            module.backend = backend  # type: ignore[assignment]
