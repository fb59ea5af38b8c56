"""The steps that are compared."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers import baseline, ours, with_diffsynth, with_simpletuner
from benchmarks.peers.contender import Contender
from benchmarks.peers.inputs import Inputs

BASELINE = "stock"


class Peer(NamedTuple):
    """Another trainer's package. Its own dependencies are left out, since they would replace h3core's versions."""

    package: str
    known_version: str  # that this benchmark was written for
    imports: str = ""  # the packages that it needs beside h3core's

    def installed_version(self) -> str | None:
        try:
            return version(self.package)
        except PackageNotFoundError:
            return None

    def how_to_install(self) -> str:
        packages = f"{self.package}=={self.known_version} {self.imports}".strip()
        return (
            f"Run `pip install --no-deps --ignore-requires-python --target DIR {packages}`, and put DIR on PYTHONPATH."
        )


class Entry(NamedTuple):
    """One line of the table."""

    title: str
    build: Callable[[Inputs, Path], Contender]  # it also gets an empty folder
    is_exact: bool = True  # it must give the baseline's loss and gradients
    peer: Peer | None = None


def h3core_with(*overrides: str) -> Callable[[Inputs, Path], Contender]:
    return partial(ours.build, overrides=overrides)


PLAIN_LOSS = "trainers.0.guidance_loss_scale=1"
KEEP_ATTENTION = "memory.keep=attention"
ROUTING = "trainers.0.attn_config.routing={type: random, share: 0.5, blocks: [1, 8]}"
ENTRIES = {
    BASELINE: Entry("stock diffusers", baseline.build),
    "simpletuner": Entry("SimpleTuner", with_simpletuner.build, peer=Peer("simpletuner", "4.10.1")),
    "diffsynth": Entry("DiffSynth-Studio", with_diffsynth.build, peer=Peer("diffsynth", "2.1.12", "einops imageio")),
    "attention": Entry("h3core, `keep: attention`", h3core_with(KEEP_ATTENTION, PLAIN_LOSS)),
    "inputs": Entry("h3core, `keep: inputs`", h3core_with("memory.keep=inputs", PLAIN_LOSS)),
    "guidance": Entry("h3core, the default guidance loss", h3core_with(KEEP_ATTENTION), is_exact=False),
    "routed": Entry("h3core, routed", h3core_with(KEEP_ATTENTION, PLAIN_LOSS, ROUTING), is_exact=False),
    "late": Entry(
        "h3core, routed, LoRA on blocks 4 to 9",
        h3core_with(KEEP_ATTENTION, PLAIN_LOSS, ROUTING, "lora.blocks=[4, 9]"),
        is_exact=False,
    ),
}
