"""A broken base is noticed before the training, and what it generated is not used for a good one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from h3core import train
from h3core.custom_modules.checks.qkv_order import read_in_order
from h3core.engine.stages import base_check
from h3core.weights.convert import convert
from h3core.weights.damage import zero_matrices
from h3core.weights.pretrained import MINI_FOLDER
from h3core.weights.shards import open_weights
from tests.support import assemble, random_inputs
from tests.weights.support import example

LOUD = "THE BASE MODEL LOOKS BROKEN"
PRESERVES = {"preservation_prompts": ["a red circle"], "preservation_share": 0.5, "preservation_num_inference_steps": 2}


@pytest.fixture
def file(tmp_path):
    convert(MINI_FOLDER / "transformer", path := tmp_path / "h3.safetensors", "comfyui")
    return path


@pytest.fixture
def run(make_config, shared_cache, caplog):
    """Train the miniature for a step, and return the warnings in the log and the report's text."""

    def run(trainer=None, **keys):
        keys = {"pretrained_model_name_or_path": "mini", "check_base": True, "max_train_steps": 1} | keys
        caplog.clear()
        folder = train(make_config(trainer or {}, **keys)).output_dir
        logged = (record.getMessage() for record in caplog.records if record.name == base_check.__name__)
        return "".join(text for text in logged if LOUD in text), (folder / "report.html").read_text()

    return run


@pytest.mark.parametrize("trainer", [{}, {"num_frames": 1}], ids=["clips", "stills"])
def test_a_good_base_gets_no_warning_and_trains_as_without_the_check(run, file, tmp_path, trainer):
    logged, report = run(trainer, transformer_path=file)
    assert (logged, "looks broken" in report) == ("", False)
    run(trainer, transformer_path=file, check_base=False, output_dir=tmp_path / "unchecked")
    loras = (load_file(tmp_path / name / "pytorch_lora_weights.safetensors") for name in ("run", "unchecked"))
    torch.testing.assert_close(*loras, rtol=0, atol=0)


def test_the_wrong_order_is_named_before_any_clip_is_generated(run, file, caplog):
    caplog.set_level("INFO")
    logged, report = run(PRESERVES, transformer_path=file, transformer_qkv="interleaved")
    assert all("Set `transformer_qkv: stacked`" in text for text in (logged, report))
    assert caplog.text.index(LOUD) < caplog.text.index("clip(s) for trainer")


def test_a_half_downloaded_file_has_its_zero_matrices_named_also_on_resuming(run, file):
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    zeros = [name for name, tensor in load_file(file).items() if tensor.numel() > 10**4 and not tensor.any()]
    for steps in (1, 2):
        for text in run(transformer_path=file, max_train_steps=steps):
            assert "unfinished or damaged download" in text
            assert any(name in text for name in zeros)
            assert "transformer_qkv" not in text


def test_an_encoders_file_with_zeros_is_named(run, tmp_path):
    base = shutil.copytree(MINI_FOLDER, tmp_path / "base")
    tensors = load_file(path := next((base / "vae").glob("*.safetensors")))
    name = max((name for name in tensors if name.startswith("decoder")), key=lambda name: tensors[name].numel())
    save_file(tensors | {name: torch.zeros_like(tensors[name])}, path)
    assert all(f"unfinished download: {name}." in text for text in run(pretrained_model_name_or_path=base))


def test_only_matrices_that_are_large_and_wholly_zero_count(tmp_path):
    late = torch.zeros(3000, 2000)
    late[-1, -1] = 1
    tensors = {"late.weight": late, "small.weight": torch.zeros(8, 8), "a.bias": torch.zeros(10**4)}
    tensors |= {"zero.weight": torch.zeros(3000, 2000), "int8.weight": torch.ones(99, 99, dtype=torch.int8)}
    save_file(tensors | {"int8.weight_scale": torch.zeros(99, 1)}, tmp_path / "a.safetensors")
    assert zero_matrices(open_weights(tmp_path)) == ["int8.weight", "zero.weight"]


@pytest.mark.parametrize("name", ["model_stacked", "model_pruned_int8_convrot"])
@pytest.mark.parametrize(("loaded", "wanted"), [("stacked", "interleaved"), ("interleaved", "stacked")])
@torch.no_grad()
def test_trying_the_other_order_equals_loading_it(make_config, name, loaded, wanted):
    keys = {"pretrained_model_name_or_path": "mini", "transformer_path": example(name)}
    model, other = (
        assemble(make_config(**keys, transformer_qkv=order), encode=False).transformer for order in (loaded, wanted)
    )
    inputs = random_inputs(model.config)
    before = model(**inputs).sample
    with read_in_order(model, loaded, wanted):
        torch.testing.assert_close(model(**inputs).sample, other(**inputs).sample)
    assert torch.equal(model(**inputs).sample, before)
    assert not torch.allclose(before, other(**inputs).sample, atol=1e-4)


def test_generated_clips_are_kept_apart_by_all_that_changes_the_model(make_config, file, tmp_path):
    base = shutil.copytree(MINI_FOLDER, tmp_path / "base")

    def clips_after(**keys):
        keys |= {"cache_dir": tmp_path / "cache", "output_dir": tmp_path / f"run-{len(list(tmp_path.iterdir()))}"}
        train(make_config(PRESERVES, pretrained_model_name_or_path=base, max_train_steps=1, **keys))
        return len(list((tmp_path / "cache").rglob("generated/*/*.parquet")))

    def change(name, **values):
        Path(base, name).write_text(json.dumps(json.loads(Path(base, name).read_text()) | values))

    assert [clips_after(transformer_path=file), clips_after(transformer_path=file)] == [1, 1]
    assert clips_after(transformer_path=file, transformer_qkv="interleaved") == 2
    assert clips_after() == 3
    change("transformer/config.json", rope_theta=77.0)
    assert clips_after() == 4
    change("scheduler/scheduler_config.json", shift=5.0)
    assert clips_after() == 5


@pytest.mark.parametrize("layer", ["proj_out", "audio_proj_out"])
def test_a_base_with_only_one_stream_broken_is_noticed(run, tmp_path, layer):
    folder = shutil.copytree(MINI_FOLDER / "transformer", tmp_path / "transformer")
    tensors = load_file(path := next(folder.glob("*.safetensors")))
    save_file(tensors | {f"{layer}.weight": tensors[f"{layer}.weight"].flip(0) * 0.3}, path)
    assert all("The likely causes" in text for text in run(transformer_path=folder))
