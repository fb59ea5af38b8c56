"""Whole commands on CUDA, in bf16."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from h3core.cli import main
from h3core.mini import MINI_FOLDER
from h3core.weights import side_models
from h3core.weights.remote import cached_snapshot
from tests.prepare.speaking import write_speaking
from tests.simulated_card import is_simulated
from tests.support import SHARED, draw_clip, read_metrics, stock_pipeline

pytestmark = pytest.mark.gpu
WHISPER, VLM = "openai/whisper-tiny", "HuggingFaceTB/SmolVLM-256M-Instruct"
SMALL_CARD = ["quantize=int8_convrot", "int8_products=all", "stream_blocks=true", "offload_activations=true"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start_config():
    """Write `run.yaml` as a new user would, and return the overrides that make its run small."""
    Path("clips").mkdir()
    if SHARED.is_dir():
        shutil.copyfile(SHARED / "footage" / "bigbuckbunny.mp4", "clips/bunny.mp4")
    else:
        draw_clip(Path("clips/drawn.mp4"))
    for index in range(3):
        Image.new("RGB", (96, 64), (200, 60 * index, 0)).save(f"clips/still{index}.png")
    assert main(["init", "clips", "--model", "mini", "--recipe", "character_24gb"]) == 0
    own = ["resolution=64", "health_samples=1", "preservation_builtin_prompts=false"]
    own += ["preservation_num_inference_steps=2", "validation_num_inference_steps=2"]
    small = [f"trainers.{index}.{key}" for index in (0, 1) for key in own]
    small += [f"trainers.0.{key}" for key in ("num_frames=22", "validation_num_frames=22", "likeness_model=null")]
    small += ["optimizer.lr_warmup_steps=0", "optimizer.learning_rate=0.003", "report_to=[]", "max_train_steps=6"]
    return small + [f"memory.{key}" for key in SMALL_CARD]


def played_by_stock_diffusers(lora_folder=None):
    pipeline = stock_pipeline(MINI_FOLDER)
    if lora_folder:
        pipeline.load_lora_weights(lora_folder, weight_name="pytorch_lora_weights.safetensors", use_safetensors=True)
    options = {"height": 32, "width": 32, "num_inference_steps": 2, "generator": torch.Generator().manual_seed(0)}
    return pipeline(prompt="m4ren", **options).get("latents")


def test_a_first_run_is_stopped_and_resumed_and_gives_a_lora_that_stock_diffusers_plays(capsys):
    arguments, run = ["train", "--config", "run.yaml", *start_config()], Path("runs/character")
    # A process of its own, which imports bitsandbytes before it has chosen its allocator, as a user's does.
    with subprocess.Popen(
        [sys.executable, "-m", "tests.simulated_card" if is_simulated() else "h3core", *arguments]
    ) as job:
        while job.poll() is None and not (run / "metrics.jsonl").exists():
            time.sleep(0.02)
        job.send_signal(signal.SIGTERM)
    assert job.returncode == 128 + signal.SIGTERM
    assert len(read_metrics(run)) < 6

    assert main(arguments) == 0
    said = capsys.readouterr().err
    for words in ("Resuming from", "in bfloat16 on cuda", "4 streamed", "4 offloaded", "int8 products: all"):
        assert words in said
    assert "BROKEN" not in said
    assert [line["step"] for line in read_metrics(run)] == [1, 2, 3, 4, 5, 6]
    assert main([*arguments, "output_dir=undisturbed"]) == 0
    loras = (load_file(folder / "pytorch_lora_weights.safetensors") for folder in (run, Path("undisturbed")))
    resumed, undisturbed = (torch.cat([weight.flatten() for weight in lora.values()]) for lora in loras)
    # A real card's attention adds up its gradients in any order.
    assert (resumed - undisturbed).norm() <= (0 if is_simulated() else 0.05) * undisturbed.norm()

    assert main(["sample", str(run), "--prompt", "m4ren", "--first-frame", "clips/still0.png", "--output", "out"]) == 0
    with av.open(str(next(Path("out").rglob("*.mp4")))) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert frames.shape[0] == 22
    assert frames.std() > 5

    base, trained = played_by_stock_diffusers(), played_by_stock_diffusers(run)
    assert trained.is_cpu
    assert trained.isfinite().all()
    assert not torch.allclose(base, trained, atol=1e-2)


def test_verify_passes(capsys):
    assert main(["verify", "mini", "--resolution", "128"]) == 0
    report = capsys.readouterr().out
    assert torch.cuda.get_device_name() in report
    assert "in bfloat16" in report
    assert [line.split()[0] for line in report.splitlines()[3:]] == ["ok"] * 5


def test_prepare_hears_and_describes_offline_and_with_no_kernel_from_the_hub(monkeypatch, capsys):
    if not shutil.which("espeak-ng") or not all(cached_snapshot(name, None) for name in (WHISPER, VLM)):
        pytest.skip("needs espeak-ng, and the two small models that .ci/run downloads")
    loaded, load = [], side_models.load

    def watched(*arguments, **options):
        model, processor = load(*arguments, **options)
        loaded.append((model.device.type, model.dtype, model.use_kernels))
        return model, processor

    monkeypatch.setattr(side_models, "load", watched)
    monkeypatch.setattr("h3core.prepare.describing.MOST_TOKENS", 8)
    monkeypatch.setattr("h3core.prepare.describing.IMAGES", 1)
    write_speaking(Path("raw/a.mp4"), [0.3, "Good morning, everyone.", 0.5])
    assert main(["prepare", "raw", "set", "--frames", "56", "--speech-model", WHISPER, "--describe-model", VLM]) == 0
    (row,) = map(json.loads, Path("set/metadata.jsonl").read_text().splitlines())
    assert "<d>[english] good morning" in row["caption"].lower()
    assert loaded == [("cuda", torch.float16, False), ("cuda", torch.bfloat16, False)]


def test_init_measures_the_card_for_its_hours_and_the_run_holds_blocks_and_mixes_sizes(capsys):
    small = start_config()
    flags = ["--model", "mini", "--recipe", "miniature", "--trigger", "zorb", "--hours", "900", "--output", "t.yaml"]
    assert main(["init", "clips", *flags]) == 0
    assert "as measured" in capsys.readouterr().out
    small += ["memory.budget_gib=1", "trainers.0.mixed_sizes=[{share: 1, resolution: 32}]", "trainers.0.late.share=0.5"]
    assert main(["train", "--config", "run.yaml", *small]) == 0
    assert "fetched only once" in capsys.readouterr().err


def test_a_lora_is_extracted_on_the_card():
    tuned = Path(shutil.copytree(MINI_FOLDER / "transformer", "tuned"))
    (file,) = tuned.glob("*.safetensors")
    weights = {name: weight.float() for name, weight in load_file(file).items()}
    name = next(name for name in weights if name.endswith("attn.to_q.weight"))
    change = torch.randn(len(weights[name]), 2) @ torch.randn(2, weights[name].shape[1]) / 100
    file.unlink()
    save_file(weights | {name: weights[name] + change}, file)
    assert main(["lora", "extract", "tuned", "mini", "found.safetensors", "--rank", "2", "--dtype", "fp32"]) == 0
    down, up = (weight for _, weight in sorted(load_file("found.safetensors").items()))
    torch.testing.assert_close(up @ down, change, rtol=0, atol=1e-4)
