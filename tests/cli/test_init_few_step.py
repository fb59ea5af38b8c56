"""`init --comfyui` finds a few-step LoRA, and has validation sample under it."""

import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from PIL import Image
from safetensors.torch import save_file

from h3core import load_config
from h3core.cli.init import recipes
from h3core.cli.main import main
from h3core.weights.comfyui import folders
from h3core.weights.pretrained import MINI_FOLDER
from tests.weights.few_step import write_adaln_lora, write_pruned
from tests.weights.support import copy_configs

EIGHT = "minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16"
FOUR = "minimax_h3_fl2v_turbo_4step_v1.0_768p"
TURBO = "minimax_h3_turbo_v4_step600_ema"
FLEX = "pika_h3_flex_fl2va_comfy_bf16"
USUAL = {"video_shift": 12, "audio_shift": 3}
RENOISED = {"num_inference_steps": 7, "levels": [1, 0.75, 0.5, 0.25, 0.1, 0.04], "step_kind": "renoise"}


@pytest.fixture(scope="module")
def model():
    return MiniMaxH3Transformer3DModel.from_pretrained(MINI_FOLDER / "transformer")


@pytest.fixture(scope="module")
def transformers(tmp_path_factory, model):
    write_pruned(model, MINI_FOLDER / "transformer", (folder := tmp_path_factory.mktemp("unet")) / "h3.safetensors")
    return folder


@pytest.fixture
def loras(tmp_path, monkeypatch, transformers):
    """A folder of LoRAs that only ComfyUI's paths file names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(folders, "user_config_path", lambda name, **_: tmp_path / "settings" / name)
    for name in ("ComfyUI/models", "my loras"):
        (tmp_path / name).mkdir(parents=True)
    paths = f"mine:\n  unet: {transformers}\n  loras: ../my loras\n"
    (tmp_path / "ComfyUI" / "extra_model_paths.yaml").write_text(paths)
    return tmp_path / "my loras"


def write_lora(folder, name, layer="diffusion_model.blocks.0.mlp.fc2", shape=(192, 384), metadata=None):
    tensors = {f"{layer}.lora_A.weight": torch.ones(2, shape[1]), f"{layer}.lora_B.weight": torch.ones(shape[0], 2)}
    save_file(tensors, folder / f"{name}.safetensors", metadata)
    return folder / f"{name}.safetensors"


def init(capsys, *arguments, output="run.yaml", base="mini"):
    assert main(["init", *arguments, "--comfyui", "ComfyUI", "--model", base, "--output", output]) == 0
    return load_config(output), capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "schedule", "alpha"),
    [
        (EIGHT, {"num_inference_steps": 9}, None),
        ("minimax_h3_fl2v_turbo_8step_v1.0_bf16", {"num_inference_steps": 9}, 8),
        (f"{FOUR}_bf16", {"num_inference_steps": 5, "video_shift": 6}, 128),
        (f"{FOUR}_comfyui_bf16", {"num_inference_steps": 5, "video_shift": 6}, None),  # it has its own scale
        (TURBO, {"num_inference_steps": 7}, None),
        (FLEX, RENOISED, None),
    ],
)
def test_each_known_lora_gets_its_settings_and_passes_check(loras, model, clips, capsys, name, schedule, alpha):
    if name == TURBO:
        write_adaln_lora(model, loras / f"{name}.safetensors")
    else:
        write_lora(loras, name, *(["transformer_blocks.0.ff.net.2"] if alpha else []))
    config, said = init(capsys, str(clips), "--recipe", "style")
    ((frozen,), (trainer,)) = config.frozen_adapters, config.trainers
    assert (frozen.path, frozen.use, frozen.alpha) == (str(loras / f"{name}.safetensors"), "validation", alpha)
    assert trainer.validation_schedule() == USUAL | schedule
    assert f"{name}.safetensors" in said
    assert f"in {schedule['num_inference_steps'] - 1} " in said
    assert main(["check", "--config", "run.yaml", "--summary"]) == 0
    assert "cannot be checked" not in capsys.readouterr().err


def test_every_recipe_validates_under_it_or_says_why_not(loras, capsys):
    for name in (FLEX, FLEX.replace("fl2va", "ref2va")):
        write_lora(loras, name)
    for recipe in recipes().keys() - {"overfit"}:  # which takes no pruned file
        config, said = init(capsys, "--recipe", recipe, output=recipe)
        if recipe == "one_shot_edit":
            assert not config.frozen_adapters
            assert "cannot retrace" in said
            continue
        assert ("ref2va" in config.frozen_adapters[0].path) == (recipe == "references_lora")
        assert "but this recipe trains" in said
        schedules = [trainer.validation_schedule() for trainer in config.trainers]
        assert schedules == [USUAL | RENOISED, {"num_inference_steps": 30}][: len(schedules)]


def test_the_settings_follow_the_prompts_to_a_trainer_of_stills(loras, tmp_path, capsys):
    write_lora(loras, FLEX)
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (64, 64)).save(tmp_path / "photos" / "a.png")
    (trainer,) = init(capsys, "photos", "--recipe", "character_24gb")[0].trainers
    assert trainer.validation_schedule() == USUAL | RENOISED


def test_files_that_do_not_fit_are_named_and_the_next_is_used(loras, model, tmp_path, capsys):
    write_lora(loras, EIGHT, shape=(64, 128))
    write_lora(loras, "minimax_h3_fl2v_turbo_8step_v1.0_768p_comfyui_bf16")
    write_adaln_lora(model, loras / f"{TURBO}.safetensors")
    write_lora(loras, f"{TURBO}_pruned", "blocks.0.adaln_proj.linear", (3456, 8))
    (loras / f"{FLEX}.safetensors").write_bytes(write_lora(loras, FLEX).read_bytes()[:-1])
    config, said = init(capsys, base=str(copy_configs(tmp_path / "base")), output="none.yaml")
    assert (config.frozen_adapters, config.trainers[0].validation_schedule()) == ([], {"num_inference_steps": 30})
    reasons = {
        EIGHT: "for another model",
        "768p_comfyui_bf16": "does not know its settings",
        TURBO: "needs the time embedder",
        "_pruned": "for one pruned file",
        FLEX: "cut short",
    }
    for name, reason in reasons.items():
        assert any(f"{name}.safetensors" in line and reason in line and "Not used" in line for line in said.split("\n"))
    assert init(capsys)[0].frozen_adapters[0].path.endswith(f"{TURBO}.safetensors")
