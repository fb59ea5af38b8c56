"""Whether the recipes fit the PCs that people have, and how long they take: the planner's answers (simulated).

ComfyUI's pruned int8 file is stood in for by a sparse file with its header, which takes no room on the disk.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.hollow_files import write_pruned_int8
from h3core import load_config
from h3core.device import GIB, pinning_limit
from h3core.engine.planning.budgets import Budgets
from h3core.engine.planning.jobs import plan_from_config
from h3core.engine.planning.plan import Plan
from h3core.engine.planning.saving.fitting import take_shortcuts
from h3core.engine.planning.saving.savings import Planned
from h3core.engine.planning.time.cards import CARDS, card_named
from h3core.engine.planning.time.estimate import span
from h3core.engine.stages.blueprint import make_blueprint
from h3core.weights.pretrained import RELEASED, Released

RECIPES = Path(__file__).parent.parent / "configs"
# GiB of RAM that are assumed gone before the planner looks: the desktop's, and this process's with CUDA loaded.
TAKEN_BY_SYSTEM = {"linux": 3, "windows": 6, "wsl": 1}
TAKEN_BY_PROCESS = 2.5


@dataclass(frozen=True)
class Job:
    recipe: str
    int8: bool
    free_on_card: int  # GiB
    ram: int
    systems: tuple[str, ...]

    def free_ram(self, system: str) -> float:
        ram = self.ram / 2 if system == "wsl" else self.ram  # WSL's default share
        return (ram - TAKEN_BY_SYSTEM[system] - TAKEN_BY_PROCESS) * GIB

    def budgets(self, system: str) -> Budgets:
        return Budgets.of_free(self.free_on_card * GIB, self.free_ram(system), pinning_limit(self.ram * GIB, system))


JOBS = [
    Job("character_24gb", True, 23, 32, ("linux", "windows", "wsl")),
    Job("audio_video_lora", False, 23, 64, ("linux", "windows")),
    Job("character_16gb", True, 15, 32, ("linux", "windows")),
    Job("edit_lora", True, 23, 32, ("linux", "windows")),
    Job("extend_lora", True, 23, 32, ("linux", "windows")),
]


def pruned_int8(folder: Path) -> str:
    """Write the file, and return the override that uses it."""
    write_pruned_int8(folder / "pruned_int8.safetensors")
    return f"transformer_path={folder / 'pruned_int8.safetensors'}"


def plans(job: Job, folder: Path) -> Iterator[tuple[str, Plan]]:
    overrides = ["mixed_precision=bf16", *([pruned_int8(folder)] if job.int8 else [])]
    config = load_config(RECIPES / f"{job.recipe}.yaml", overrides)
    blueprint = make_blueprint(config, model=Released(), speed=card_named("rtx4090").speed())
    for system in job.systems:
        yield system, plan_from_config(blueprint, gpu=job.budgets(system))


def print_hours(card_name: str = "h100") -> None:
    """Of each recipe that trains a LoRA on the released model."""
    card = card_named(card_name)
    budgets = Budgets.of_free(card.free_gib * GIB, 128 * GIB)
    print(f"| On the {card.name} | Seconds a step | Hours | Of them validation |\n|---|---|---|---|")
    for path in sorted(RECIPES.glob("*.yaml")):
        config = load_config(path, ["mixed_precision=bf16"])
        if config.lora and config.pretrained_model_name_or_path == RELEASED:
            blueprint = make_blueprint(config, model=Released(config.partition), speed=card.speed())
            time = plan_from_config(blueprint, gpu=budgets).time
            if not (time and time.hours):
                raise SystemExit(f"{path.stem} does not fit.")
            cells = (span(*time.step_seconds), span(*map(sum, time.hours)), f"{time.validation_share:.0%}")
            print("", f"`{path.stem}`", *cells, "", sep=" | ", flush=True)


def print_evenings(folder: Path) -> None:
    """Print the hours of a character on each card: as its recipe ships, and with the shortcuts of `init --hours`."""
    print("| Card | Recipe | As it ships | Shortcuts without routing | With routing too |", "|---" * 5 + "|", sep="\n")
    for card in CARDS.values():
        recipe = "character_16gb" if card.gib < 24 else "character_24gb"
        config = load_config(RECIPES / f"{recipe}.yaml", ["mixed_precision=bf16", pruned_int8(folder)])
        blueprint = make_blueprint(config, model=Released(), speed=card.speed())
        shipped = Planned.of(blueprint, Budgets.of_machine(card, ram_gb=32))
        *_, unrouted, routed = shipped, *(planned for _, planned in take_shortcuts(shipped))
        hours = (planned.plan.to_dict()["run_hours"] for planned in (shipped, unrouted, routed))
        print("", card.name, f"`{recipe}`", *(span(*pair) for pair in hours), "", sep=" | ", flush=True)


def print_plans(folder: Path) -> None:
    print(
        "| Recipe | Card's free GiB | RAM | System | Fits | Device | Host | Pinned | Plan |", "|---" * 9 + "|", sep="\n"
    )
    for job in JOBS:
        for system, plan in plans(job, folder):
            device = f"{plan.device_bytes / GIB:.1f} of {plan.budgets.device / GIB:.1f}"
            host = f"{plan.host_bytes / GIB:.1f} of {plan.budgets.host / GIB:.1f}"
            cells = (job.recipe, job.free_on_card, job.ram, system, plan.fits, device, host)
            print("", *cells, f"{plan.pinned_bytes / GIB:.1f}", plan.choices(), "", sep=" | ", flush=True)
            print(*plan.advice, sep="\n", end="\n" if plan.advice else "")
            print(plan.time)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_evenings(Path(folder))
        print_plans(Path(folder))
    print_hours()


if __name__ == "__main__":
    main()
