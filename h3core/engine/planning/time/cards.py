"""Cards' published peak rates, and the share of them that a training step reaches."""

from __future__ import annotations

import re
from dataclasses import dataclass

from h3core.errors import ConfigError

TERA, GIGA = 1e12, 1e9
PCIE = {4: 25 * GIGA, 5: 50 * GIGA}  # bytes a second, each way, over 16 lanes
SPREAD = 1.9  # from the slow end of an estimate to its fast end


@dataclass(frozen=True)
class Rates:
    """What a card really does in a second."""

    flops: float
    int8_flops: float
    bus_bytes: float

    def scaled(self, factor: float) -> Rates:
        """Return these rates with the computation `factor` times as fast."""
        return Rates(self.flops * factor, self.int8_flops * factor, self.bus_bytes)


@dataclass(frozen=True)
class Speed:
    """The range that a card's rates lie in, and where it comes from."""

    slowest: Rates
    fastest: Rates
    card: str
    measured: bool = False

    @property
    def usual(self) -> Rates:
        return self.slowest.scaled((self.fastest.flops / self.slowest.flops) ** 0.5)


@dataclass(frozen=True)
class Card:
    name: str
    gib: int
    bf16: float  # dense peak with float32 accumulation, in TFLOPS
    int8: float
    pcie: int
    least_share: float  # of the peak, in a whole step with the default kernels
    lanes: int = 16  # of its PCIe link

    @property
    def usual_ram_gb(self) -> int:
        """The RAM that its machine is assumed to have: a well-equipped PC's, or a server's."""
        return 64 if self.gib <= 32 else 128

    @property
    def free_gib(self) -> float:
        """The memory that is left after the driver and a desktop."""
        return self.gib - 1

    def speed(self) -> Speed:
        # Quantising and rescaling around each int8 product take about half of its peak rate.
        slowest = Rates(self.bf16 * TERA, self.int8 * TERA / 2, PCIE[self.pcie] * self.lanes / 16)
        slowest = slowest.scaled(self.least_share)
        return Speed(slowest, slowest.scaled(SPREAD), self.name)


# Published LoRA steps reach 35% of peak on an H100, 56% on an RTX 4090 and from 22% on a B200. The faster a card's
# products, the more the rest of a step weighs.
CARDS = {
    "rtx3090": Card("RTX 3090", 24, 71, 284, 4, 0.42),
    "rtx4060ti": Card("RTX 4060 Ti", 16, 44, 177, 4, 0.42, lanes=8),
    "rtx4080": Card("RTX 4080", 16, 97, 390, 4, 0.42),
    "rtx4090": Card("RTX 4090", 24, 165, 661, 4, 0.42),
    "rtx5060ti": Card("RTX 5060 Ti", 16, 47, 190, 5, 0.42, lanes=8),
    "rtx5080": Card("RTX 5080", 16, 113, 450, 5, 0.42),
    "rtx5090": Card("RTX 5090", 32, 210, 838, 5, 0.42),
    "rtxpro6000": Card("RTX PRO 6000", 96, 504, 1008, 5, 0.33),
    "l40s": Card("L40S", 48, 362, 733, 4, 0.33),
    "a100": Card("A100", 80, 312, 624, 4, 0.35),
    "h100": Card("H100 SXM", 80, 989, 1979, 5, 0.26),
    "b200": Card("B200", 180, 2250, 4500, 5, 0.18),
}
USUAL_CARD = CARDS["rtx4090"]  # weighs copies against computation where the card is unknown


def card_named(name: str) -> Card:
    """Find a card by a name such as `rtx4090`, `RTX 4090` or `4090`."""
    key = re.sub(r"[\s_-]|sxm$|nvidia|geforce", "", name.lower())
    card = CARDS.get(key) or CARDS.get(f"rtx{key}")
    if card is None:
        raise ConfigError("--gpu", f"unknown card {name!r}. Choose from: {', '.join(CARDS)}.")
    return card
