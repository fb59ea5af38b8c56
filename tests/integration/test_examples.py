"""The examples, `init` and `verify`, on the miniature."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from examples import from_python, own_loop
from h3core import load_config, train
from h3core.cli import main
from h3core.custom_modules import PlainMLP
from h3core.engine.planning.search import Demand
from h3core.mini import MINI_FOLDER, draw_clips
from h3core.weights.shards import read_tensors, write_tensors
from tests.support import ROOT, read_metrics, stock_pipeline

SHORT = ["max_train_steps=3", "trainers.0.validation_num_inference_steps=3"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_clips("clips", 2)


def run(name, *overrides):
    return train(ROOT / "examples" / f"{name}.yaml", [*SHORT, *overrides]).output_dir


def test_a_custom_loss():
    line = {name.removeprefix("MotionTrainer/"): value for name, value in read_metrics(run("custom_loss"))[0].items()}
    assert line["motion_loss"] > 0
    assert line["loss"] == pytest.approx(line["video_loss"] + line["audio_loss"] + 0.25 * line["motion_loss"])


def test_the_trainer_from_scratch_equals_the_plain_one():
    own = run("from_scratch")
    plain = run(
        "from_scratch", "trainers.0.trainer_name=audio_video", "trainers.0.guidance_loss_scale=1", "output_dir=b"
    )
    assert [line["loss"] for line in read_metrics(own)] == pytest.approx([line["loss"] for line in read_metrics(plain)])
    assert (own / "validation/PlainFlowTrainer/step-3/sample-00.mp4").is_file()


def test_learned_processors_are_exported_and_sampled():
    folder = run("processors", "optimizer.learning_rate=0.05", "lora.target_modules=[to_q]")
    gates = torch.cat(list(load_file(folder / "extra_weights.safetensors").values()))
    assert gates.shape == (16, 1)
    assert (gates - 1).abs().max() > 0.05
    assert main(["sample", str(folder), "--output", "again"]) == 0
    tensors, metadata = read_tensors(path := folder / "extra_weights.safetensors")
    write_tensors(path, {name: torch.ones_like(gate) for name, gate in tensors.items()}, metadata)
    assert main(["sample", str(folder), "--output", "ungated"]) == 0
    shown, again, ungated = (
        Path(root, "audio_video/step-3/grid.png").read_bytes() for root in (folder / "validation", "again", "ungated")
    )
    assert shown == again != ungated  # the grids are lossless


def projection_loaded_by_the_card(*overrides):
    folder = run("custom_loss", "trainers.0.validation_prompts=[]", "optimizer.learning_rate=0.01", *overrides)
    lines = (folder / "README.md").read_text().partition("## Loading")[2].splitlines()
    code = "\n".join(line[4:] for line in lines if line.startswith("    "))
    exec(code.replace("THIS_FOLDER", folder.as_posix()), names := {})
    return names["pipeline"].transformer.transformer_blocks[0].attn.to_q


def test_the_model_cards_code_loads_every_adapter():
    adapters = ["lora.rank=4", "adapters.voice.rank=2", "trainers.0.attn_config.adapters=[default, voice]"]
    layer = projection_loaded_by_the_card(*adapters)
    assert {name: layer.r[name] for name in layer.active_adapters} == {"default": 4, "voice": 2}


def test_the_model_cards_code_loads_a_full_fine_tune():
    base = own_loop.load().transformer_blocks[0].attn.to_q.weight.bfloat16()
    assert not torch.equal(projection_loaded_by_the_card("lora=null").weight, base)


def test_training_twice_from_python(capsys):
    from_python.main()
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines[1:]] == ["stopped at step 5", "completed at step 10"]


def test_the_transformer_in_the_stock_pipeline_and_a_plain_loop():
    state = own_loop.in_the_stock_pipeline(model := own_loop.load())
    request = {"height": 64, "width": 64, "num_inference_steps": 10, "generator": torch.Generator().manual_seed(0)}
    expected = stock_pipeline(MINI_FOLDER)(prompt=state.get("prompt"), **request)
    torch.testing.assert_close(state.get("latents"), expected.get("latents"), atol=1e-3, rtol=0)
    losses = own_loop.in_a_plain_loop(model, state, steps=4)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("name", ["my clips", "a: b #1 'x' ${y} \\1 é"])
def test_init_writes_a_config_that_trains(name, capsys):
    shutil.move("clips", name)
    assert main(["init", name, "--recipe", "miniature"]) == 0
    assert load_config("run.yaml").trainers[0].dataset_name.endswith(name)
    assert main(["train", "--config", "run.yaml", *SHORT]) == 0
    assert main(["init", name]) == main(["init", "absent", "--output", "b.yaml"]) == 2
    assert "run.yaml already exists" in capsys.readouterr().err


def test_init_lists_and_copies_every_recipe(capsys, tmp_path):
    assert main(["init", "--list"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names == sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))
    for name in names:
        assert main(["init", "--recipe", name, "--output", name]) == 0
        assert (tmp_path / name).read_text() == (ROOT / "configs" / f"{name}.yaml").read_text()


def verdicts(capsys):
    return {line.split()[1]: line.split()[0] for line in capsys.readouterr().out.splitlines()[3:]}


def test_verify_passes_the_miniature(capsys):
    assert main(["verify", "mini"]) == 0
    assert verdicts(capsys) == dict.fromkeys(("blocks", "fold", "training", "memory", "export"), "ok")


def test_verify_finds_faults(capsys, monkeypatch):
    monkeypatch.setattr(PlainMLP, "forward", lambda self, ff, rows, layout: 1.01 * ff(rows))
    monkeypatch.setattr(Demand, "device", lambda self, plans: self.resident)
    monkeypatch.setattr("h3core.engine.verification.load_export", lambda *_: 0)
    assert main(["verify", "mini"]) == 1
    assert [check for check, verdict in verdicts(capsys).items() if verdict == "FAILED"] == [
        "blocks",
        "memory",
        "export",
    ]
