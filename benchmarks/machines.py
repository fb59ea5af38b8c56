"""Whether the recipes fit the PCs that people have, and how long they take: the planner's answers (simulated).

ComfyUI's pruned int8 file is stood in for by a sparse file with its header, which takes no room on the disk.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from h3core import load_config
from h3core.custom_modules.loading import Storage, empty_transformer
from h3core.device import GIB, pinning_limit
from h3core.engine.planning.budgets import Budgets
from h3core.engine.planning.jobs import plan_from_config
from h3core.engine.planning.plan import Plan
from h3core.engine.planning.time.cards import card_named
from h3core.engine.planning.time.estimate import span
from h3core.engine.stages.blueprint import make_blueprint
from h3core.weights import native
from h3core.weights.codes import Coding
from h3core.weights.pretrained import RELEASED, Released
from h3core.weights.shards import DTYPES
from h3core.weights.source import TIME_TABLE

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

    def budgets(self, system: str) -> Budgets:
        ram = self.ram / 2 if system == "wsl" else self.ram  # WSL's default share
        free = ram - TAKEN_BY_SYSTEM[system] - TAKEN_BY_PROCESS
        return Budgets.of_free(self.free_on_card * GIB, free * GIB, pinning_limit(self.ram * GIB, system))


JOBS = [
    Job("character_24gb", True, 23, 32, ("linux", "windows", "wsl")),
    Job("audio_video_lora", False, 23, 64, ("linux", "windows")),
    Job("character_16gb", True, 15, 32, ("linux", "windows")),
]


def write_pruned_int8_header(path: Path) -> None:
    """The released model as ComfyUI's pruned int8 file. Only the tensors that describe it have values."""
    table = torch.zeros(1025, 8)
    weights = empty_transformer({"time_embed_dim": table.shape[1]}, torch.bfloat16, table).state_dict()
    described, hollow = {TIME_TABLE: table}, {}
    for key, names in native.by_native_name(weights).items():
        hollow[key] = native.join_rows([weights[name] for name in native.diffusers_names(key)], key)
        if Storage(fold_adaln=True).is_large(names[0]):
            hollow[key] = hollow[key].to(torch.int8)
            hollow[f"{key}_scale"] = hollow[key][:, :1].float()
            described[key.removesuffix("weight") + "comfy_quant"] = Coding("int8", 256).describe()
    codes, header, offset = {dtype: code for code, dtype in DTYPES.items()}, {}, 0
    for name, tensor in (described | hollow).items():
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": codes[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(tensor.numpy().tobytes() for tensor in described.values())
        file.truncate(8 + len(text) + offset)


def plans(job: Job, folder: Path) -> Iterator[tuple[str, Plan]]:
    overrides = ["mixed_precision=bf16"]
    if job.int8:
        write_pruned_int8_header(folder / "pruned_int8.safetensors")
        overrides.append(f"transformer_path={folder / 'pruned_int8.safetensors'}")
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


def main() -> None:
    print(
        "| Recipe | Card's free GiB | RAM | System | Fits | Device | Host | Pinned | Plan |", "|---" * 9 + "|", sep="\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        for job in JOBS:
            for system, plan in plans(job, Path(folder)):
                device = f"{plan.device_bytes / GIB:.1f} of {plan.budgets.device / GIB:.1f}"
                host = f"{plan.host_bytes / GIB:.1f} of {plan.budgets.host / GIB:.1f}"
                cells = (job.recipe, job.free_on_card, job.ram, system, plan.fits, device, host)
                print("", *cells, f"{plan.pinned_bytes / GIB:.1f}", plan.choices(), "", sep=" | ", flush=True)
                print(*plan.advice, sep="\n", end="\n" if plan.advice else "")
                print(plan.time)
    print_hours()


if __name__ == "__main__":
    main()
