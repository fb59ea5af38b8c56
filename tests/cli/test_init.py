"""`h3core init`: from a folder of footage and a ComfyUI folder to a config that works."""

import contextlib
import io
import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from h3core import load_config
from h3core.cli.init import recipes
from h3core.cli.main import main
from h3core.config.schema import to_plain
from h3core.weights.convert import convert
from h3core.weights.pretrained import MINI_FOLDER
from tests.support import SHARED, needs_shared, stock_pipeline
from tests.weights.support import component, copy_configs, example

TRANSFORMER = "minimax_h3_fl2va_bf16.safetensors"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def comfyui(tmp_path):
    """The miniature's four files, under names and in folders that tell little."""
    models = tmp_path / "ComfyUI" / "models"
    files = {"text_encoder_fp32": "clip/a", "video_vae_int8_convrot": "vae/h3/b", "audio_vae_fp32": "vae/c"}
    for name, place in files.items():
        (models / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(component(name), models / f"{place}.safetensors")
    convert(MINI_FOLDER / "transformer", models / "diffusion_models" / TRANSFORMER, "comfyui")
    return models


def add_stills(folder, count=2):
    folder.mkdir(exist_ok=True)
    for index in range(count):
        Image.new("RGB", (96, 64), (200, 20 * index, 0)).save(folder / f"still{index}.png")


def checked_files(capsys, *overrides):
    capsys.readouterr()
    assert main(["check", "--config", "run.yaml", "--json", *overrides]) == 0
    return json.loads(capsys.readouterr().out)["items"]


@pytest.mark.parametrize("recipe", ["character_24gb", "two_trainers"])
@pytest.mark.parametrize(("has_clip", "stills"), [(True, 2), (True, 0), (False, 10)])
def test_one_folder_serves_a_recipe_of_two_trainers(recipe, has_clip, stills, clips, tmp_path, capsys):
    add_stills(tmp_path / "mine", stills)
    if has_clip:
        shutil.copy(clips / "red.mp4", tmp_path / "mine")  # without its caption
    assert main(["init", "mine", "--recipe", recipe, "--model", "mini", "--trigger", "zed"]) == 0
    assert "caption will be only 'zed'" in capsys.readouterr().out
    items, trainers = checked_files(capsys), load_config("run.yaml").trainers
    assert sorted(item["file"] for item in items) == sorted(file.name for file in (tmp_path / "mine").iterdir())
    assert {(item["file"].endswith(".png"), item["num_frames"]) for item in items} <= {(True, 1), (False, 22)}
    assert len(trainers) == has_clip + bool(stills)
    assert sum(item["reason"] == "held out" for item in items) == (recipe == "character_24gb" and stills == 10)
    assert "Live-action, zed" in trainers[0].validation_prompts[0]
    assert (trainers[0].validation_num_frames or trainers[0].num_frames) > 1


def test_a_folder_of_photos_beside_the_clips_is_kept(clips, tmp_path):
    add_stills(tmp_path / "photos")
    assert main(["init", str(clips), "--recipe", "character_24gb"]) == 0
    assert [t.dataset_name for t in load_config("run.yaml").trainers] == [str(clips), str(tmp_path / "photos")]


def test_ranges_of_blocks_follow_the_models_depth(capsys):
    assert main(["init", "--recipe", "fast", "--model", "mini"]) == 0
    config = to_plain(load_config("run.yaml"))
    assert config["lora"]["blocks"] == [2, 3]
    assert config["trainers"][0]["attn_config"]["routing"]["blocks"] == [1, 2]
    assert "has 4 blocks" in capsys.readouterr().out


def test_a_trigger_stays_text_in_every_recipe():
    trigger = """a: "b' #c \\1 ${d} 猫"""
    for name in recipes():
        assert main(["init", "--recipe", name, "--trigger", trigger, "--output", name]) == 0
        trainers = load_config(name).trainers
        assert {trainer.trigger_word for trainer in trainers} == {trigger}
        prompts = [getattr(prompt, "prompt", prompt) for prompt in trainers[0].validation_prompts]
        assert [trigger in prompt for prompt in prompts] == [True, False][: len(prompts)]
    assert main(["init", "--trigger", "two\nlines"]) == main(["init", "--trigger", " "]) == 2


def test_among_many_files_the_right_ones_are_taken_and_the_rest_explained(comfyui, tmp_path, capsys):
    elsewhere = tmp_path / "other disk" / "encoders"
    elsewhere.mkdir(parents=True)
    shutil.copyfile(component("text_encoder_nvfp4_awq"), elsewhere / "0.safetensors")
    (comfyui.parent / "extra_model_paths.yaml").write_text("mine: {base_path: ../other disk, text_encoders: encoders}")
    shutil.move(comfyui / "vae", tmp_path / "linked")
    (comfyui / "vae").symlink_to(tmp_path / "linked")
    (comfyui / "vae" / "loop").symlink_to(comfyui)
    folder = comfyui / "diffusion_models"
    for name in ("a_ref2va", "merge"):
        shutil.copyfile(folder / TRANSFORMER, folder / f"{name}.safetensors")
    shutil.copyfile(example("lora_comfyui"), folder / "lora.safetensors")
    (folder / "h3_cut.safetensors").write_bytes((folder / TRANSFORMER).read_bytes()[:-1])
    names = ("video_patch_proj.weight", "final_layer.video_out.weight")
    save_file({name: torch.ones(1) for name in names}, folder / "stills.safetensors")

    def init(recipe):
        assert main(["init", "--comfyui", "ComfyUI", "--model", "mini", "--recipe", recipe, "--output", recipe]) == 0
        return load_config(recipe), capsys.readouterr().out

    config, said = init("character_16gb")
    assert config.transformer_path == str(folder / TRANSFORMER)
    assert config.text_encoder_path == str(comfyui / "clip/a.safetensors")
    assert config.vae_path == str(comfyui / "vae/h3/b.safetensors")
    assert config.audio_vae_path == str(comfyui / "vae/c.safetensors")
    for words in ("0.safetensors (nvfp4", "other partition", "h3_cut.safetensors is cut short", "MiniMax-H3-Image"):
        assert words in said
    assert "does not say whether it is FL2VA" not in said
    assert init("references_lora")[0].transformer_path == str(folder / "a_ref2va.safetensors")
    (folder / TRANSFORMER).unlink()
    (comfyui / "vae/c.safetensors").unlink()
    config, said = init("audio_video_lora")
    assert (config.transformer_path, config.audio_vae_path) == (str(folder / "merge.safetensors"), None)
    assert "Make sure that it is FL2VA" in said
    assert "audio_vae_path: none found" in said
    (tmp_path / "empty").mkdir()
    assert main(["init", "--comfyui", "empty", "--model", "mini"]) == 2
    assert not (tmp_path / "run.yaml").exists()


@needs_shared
def test_a_first_run_from_comfyuis_files_gives_a_lora_that_stock_diffusers_plays(comfyui, tmp_path, capsys):
    add_stills(tmp_path / "clips")
    shutil.copyfile(SHARED / "footage" / "bigbuckbunny.mp4", tmp_path / "clips" / "bunny.mp4")
    copy_configs(tmp_path / "base")
    arguments = ["--comfyui", "ComfyUI", "--trigger", "zorb", "--recipe", "character_24gb", "--model", "base"]
    assert main(["init", "clips", *arguments]) == 0
    small = ["max_train_steps=2", "optimizer.lr_warmup_steps=0", "optimizer.learning_rate=0.01", "report_to=[]"]
    small += [f"trainers.{index}.{key}" for index in (0, 1) for key in ("resolution=64", "health_samples=0")]
    small += [f"trainers.0.{key}" for key in ("num_frames=22", "validation_num_frames=22")]
    small += ["trainers.0.validation_num_inference_steps=2", "memory.keep=inputs", "trainers.0.likeness_model=null"]
    quick = ("preservation_builtin_prompts=false", "preservation_num_inference_steps=2")
    small += [f"trainers.{index}.{key}" for index in (0, 1) for key in quick]
    assert len(checked_files(capsys, *small)) == 3
    assert main(["plan", "--config", "run.yaml", *small]) == 0
    assert main(["train", "--config", "run.yaml", *small]) == 0
    run = load_config("run.yaml").output_dir
    assert main(["sample", run, "--prompt", "zorb", "--first-frame", "clips/still0.png", "--output", "samples"]) == 0
    assert list((tmp_path / "samples").rglob("*.mp4"))

    pipeline = stock_pipeline(MINI_FOLDER)

    def play():
        options = {"height": 32, "width": 32, "num_inference_steps": 2, "generator": torch.Generator().manual_seed(0)}
        return pipeline(prompt="zorb", **options).get("latents")

    before = play()
    pipeline.load_lora_weights(run, weight_name="pytorch_lora_weights.safetensors", use_safetensors=True)
    after = play()
    assert after.isfinite().all()
    assert not torch.allclose(before, after, atol=1e-3)


@pytest.mark.parametrize("recipe", recipes())
def test_what_init_writes_for_a_dataset_passes_check(recipe, clips, tmp_path, capsys, caplog):
    for folder in ("pairs/source", "pairs/target", "faces"):
        shutil.copytree(clips, tmp_path / folder, ignore=shutil.ignore_patterns("*.txt" * (folder != "pairs/target")))
    assert main(["init", "pairs" if recipe == "edit_lora" else str(clips), "--recipe", recipe, "--model", "mini"]) == 0
    assert main(["check", "--config", "run.yaml", "--summary"]) == 0
    stops = [text for text in caplog.messages if "will stop" in text and "likeness_model" not in text]
    assert not stops or "do not exist yet" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("empty", "no usable clip"),
        ("stills", "it has no caption"),
        ("stills --recipe extend_lora --trigger zed", "needs a clip"),
        ("stills --recipe references_lora", "has no column `references`"),
        ("--recipe miniature --trigger red", "contains the trigger word"),
    ],
)
def test_init_writes_nothing_that_check_would_refuse(arguments, words, tmp_path, capsys):
    add_stills(tmp_path / "stills")
    (tmp_path / "empty").mkdir()
    assert main(["init", *arguments.split(), "--model", "mini"]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "run.yaml").exists()


def test_a_full_disk_leaves_no_part_of_a_config(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        with contextlib.redirect_stderr(said := io.StringIO()):
            code = main(["init", "--recipe", "character_16gb"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, list(tmp_path.iterdir())) == (1, [])
    assert "Free some space" in said.getvalue()
