"""Record what a release offers and what it writes, for test_release.py. Run it on the release's own source:

PYTHONPATH=<the release's checkout> python tests/integration/release/record.py <its commit>
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import surface
import torch
import yaml
from diffusers import MiniMaxH3Transformer3DModel
from PIL import Image

import h3core
from h3core.cli import main
from h3core.engine.stages import tuning
from h3core.mini import MINI_FOLDER, draw_clips

HERE, CHECKOUT = Path(__file__).resolve().parent / sys.argv[1], Path(h3core.__file__).parent.parent
TINY = {"num_layers": 1, "num_refiner_layers": 1, "hidden_size": 16, "ffn_dim": 16, "num_attention_heads": 1}
TINY |= {"attention_head_dim": 16, "rope_freq_dim": 2, "freq_dim": 8, "time_embed_hidden_dim": 8, "time_embed_dim": 8}
TRAINER = {
    "trainer_name": "audio_video",
    "dataset_name": "clips",
    "resolution": 64,
    "num_frames": 22,
    "health_samples": 1,
    "validation_prompts": ["a zorb"],
    "validation_num_inference_steps": 3,
}
PRESERVES = {"preservation_share": 0.5, "preservation_prompts": ["a red square"], "preservation_num_inference_steps": 2}
RUNS = {
    "lora": {"lora": {"rank": 2}, "ema_decay": 0.5, "trainers": [TRAINER | {"trigger_word": "z0rb"}]},
    "full": {"lora": None, "trainable_modules": ["attn", "audio_proj_out"], "trainers": [TRAINER | {"task": "fl2va"}]},
    "preserving": {"lora": {"rank": 2}, "trainers": [TRAINER | PRESERVES | {"guidance_loss_share": 0.5}]},
}
STEPS = 2


def module_names():
    for folder, prefix in (("h3core", ()), ("trainers", ("h3core",)), ("custom_modules", ("h3core",))):
        for file in sorted((CHECKOUT / folder).rglob("*.py")):
            parts = (*prefix, *file.relative_to(CHECKOUT).with_suffix("").parts)
            if parts[-1] != "__main__":
                yield ".".join(parts).removesuffix(".__init__")


def public_paths(modules):
    """Every `__all__` but that of the libraries' private names, and whatever the docs and examples import."""
    paths = set()
    for module in set(modules) - {"h3core.stock"}:
        paths |= {f"{module}:{name}" for name in getattr(surface.find(module), "__all__", ())}
    for file in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.[mp][dy]"), *CHECKOUT.glob("examples/*.py")):
        for module, names in re.findall(r"^from (h3core\S*) import ([\w, ]+)$", file.read_text(), re.MULTILINE):
            paths |= {f"{module}:{name}" for name in names.split(", ")}
    return sorted(paths | {f"{path}.TrainerConfig" for path in paths if path.endswith("Trainer")})


def record_surface():
    modules = list(module_names())
    names = {path: surface.describe(surface.find(path)) for path in public_paths(modules)}
    lines = [["module", module, None] for module in modules]
    lines += [["name", path, described] for path, described in names.items()]
    lines += [["command", command, flags] for command, flags in surface.commands().items()]
    (HERE / "surface.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def record_files():
    """In the working folder: data, a cache and two runs, and the metrics of the step that follows each."""
    draw_clips("clips", 1)
    Image.fromarray(np.indices((64, 64, 3)).sum(0).astype(np.uint8)).save("clips/still.png")
    Path("clips/still.txt").write_text("a grey slope")
    torch.manual_seed(0)
    text_dim = json.loads((MINI_FOLDER / "transformer/config.json").read_text())["text_dim"]
    MiniMaxH3Transformer3DModel(**TINY, text_dim=text_dim).save_pretrained("base")
    for name, own in RUNS.items():
        config = {"pretrained_model_name_or_path": "mini", "transformer_path": "base", "output_dir": name}
        config |= {"cache_dir": "cache", "max_train_steps": STEPS, "report_to": [], "memory": {"keep": "inputs"}}
        Path(f"{name}.yaml").write_text(yaml.safe_dump(config | {"optimizer": {"learning_rate": 0.03}} | own))
        with mock.patch.object(tuning, "is_measured", lambda _, name=name: name == "preserving"):  # as on a GPU
            h3core.train(f"{name}.yaml")
        h3core.train(f"{name}.yaml", [f"max_train_steps={STEPS + 2}", "output_dir=longer"])
        shutil.copy("longer/metrics.jsonl", f"{name}-metrics.jsonl")
        shutil.copy("longer/validation/metrics.jsonl", f"{name}-validation.jsonl")
        shutil.rmtree("longer")
    assert main(["prepare", "clips", "prepared", "--no-describe", "--speech-model", "openai/whisper-tiny"]) == 0
    for folder in ("locks", "digests"):  # empty, and by inode time
        shutil.rmtree(Path("cache/v1", folder))
    for picture in (*Path("full").rglob("*.png"), *Path().glob("[lp]*/validation/**/*.png")):  # most of the bytes
        picture.unlink()
    shutil.make_archive(str(HERE / "files"), "zip")


if __name__ == "__main__":
    HERE.mkdir(exist_ok=True)
    record_surface()
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        record_files()
        os.chdir(HERE)
