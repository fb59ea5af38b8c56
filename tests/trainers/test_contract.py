"""What a trainer of one's own can count on."""

import json

import pytest
import torch
from safetensors.torch import load_file

from h3core import CheckpointError, ConfigError, load_config, sample, train
from h3core.config.text import to_yaml
from h3core.engine.stages.blueprint import make_blueprint
from h3core.trainers import AudioAnchor, GuidanceLoss
from tests.support import TRANSFORMER, draw_clip, read_metrics
from tests.trainers import plugins
from tests.trainers.plugins import SEEN

SGD = {"name": "torch.optim:SGD", "weight_decay": 0}
SMALL = {"num_frames": 5, "resolution": 32}


@pytest.fixture(autouse=True)
def nothing_seen(shared_cache):
    SEEN.clear()


def plugin(name, /, **keys):
    return {"trainer_name": f"tests.trainers.plugins:{name}", **SMALL, **keys}


def stop_at(step):
    return lambda progress: progress.step == step and progress.save_and_stop()


def test_configure_has_the_context(make_config, tmp_path):
    make_blueprint(load_config(make_config(plugin("Early"), gradient_accumulation_steps=3)))
    assert [(tmp_path / "run", 3, 1, TRANSFORMER["text_dim"])] == SEEN


def test_enum_and_path_keys_are_typed_and_written_back(make_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(make_config(plugin("Early", mode="hard")), ["trainers.0.notes=2024"])
    assert (config.trainers[0].mode, config.trainers[0].notes) == (plugins.Mode.HARD, tmp_path / "2024")
    (tmp_path / "again.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "again.yaml") == config
    with pytest.raises(ConfigError, match=r"trainers\.0\.mode.*Did you mean 'hard'"):
        load_config(config, ["trainers.0.mode=hardd"])


def test_listed_objectives_combine_on_any_trainer_and_the_health_report_too(make_config, tmp_path):
    listed = [{"type": "tests.trainers.plugins:Weigh", "factor": 3}, "tests.trainers.plugins:mute"]
    usual = {"name": "usual", "seed": 1, **SMALL, "health_samples": 1}
    own = plugin("Composed", name="own", seed=1, objectives=["guidance_loss", *listed], health_samples=1)
    folder = train(make_config(usual, own, max_train_steps=1)).output_dir
    (line,) = read_metrics(folder)
    assert line["own/loss"] == pytest.approx(3 * line["usual/video_loss"])
    health = {key: value for line in read_metrics(folder / "validation") for key, value in line.items()}
    for name in ("guidance_gap", "training_data_video_loss"):
        assert health[f"own/{name}"] == pytest.approx(health[f"usual/{name}"])
    assert load_config(folder / "config.yaml").trainers[1].objectives[1].options == {"factor": 3}


def test_a_listed_objective_replaces_the_default_of_its_kind(make_config):
    trainer = {"objectives": ["audio_anchor", {"type": "guidance_loss", "scale": 2}]}
    (built,) = make_blueprint(load_config(make_config(trainer, lora=None))).trainers
    assert built.all_objectives() == [GuidanceLoss(2.0), AudioAnchor(1.0)]
    assert built.uses_base


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        ({"objectives": ["guidance"]}, r"objectives\.0\.type.*'guidance_loss'"),
        ({"objectives": [{"type": "audio_anchor", "wieght": 1}]}, r"objectives\.0\.wieght.*'weight'"),
        ({"objectives": [{"type": "tests.trainers.plugins:Weigh", "factor": 0}]}, r"factor: must be above 0"),
        ({"objectives": [{"type": "tests.trainers.plugins:mute", "all": True}]}, "takes no options"),
        ({"objectives": [{"type": "guidance_loss", "scale": 0.5}]}, r"objectives\.0\.scale: must be at least 1"),
        ({"objectives": [{"type": "guidance_loss", "min_level": 15}]}, r"min_level: must be at most 1"),
        ({"objectives": ["guidance_loss"], "guidance_loss_scale": 2}, "guidance_loss_scale: has no effect"),
        ({"trainer_name": "examples.from_scratch:PlainFlowTrainer", "objectives": ["base_target"]}, "would be ignored"),
        ({"training_step_offset": 1}, "must be below training_step_interval"),
    ],
)
def test_objectives_and_turns_that_cannot_work_are_refused(make_config, trainer, message):
    with pytest.raises(ConfigError, match=message):
        train(make_config(SMALL | trainer))


def test_pairs_come_whole_and_one_that_loses_a_member_is_left_out_by_name(make_config, tmp_path, caplog):
    for name in ("a1", "a2", "b1", "b2", "c1", "c2"):
        draw_clip(tmp_path / "pairs" / f"{name}.mp4", num_frames=5)
    (tmp_path / "pairs" / "b1.mp4").write_bytes(b"broken")
    trainer = plugin("Pairs", dataset_name=tmp_path / "pairs", pair_sampler_group_size=2, train_batch_size=3)
    train(make_config(trainer))
    assert sorted(tuple(part.file[:2] for part in group) for group in SEEN) == [("a1", "a2")] * 3 + [("c1", "c2")] * 3
    assert all(first.seed == second.seed for first, second in SEEN)
    assert len({group[0].seed for group in SEEN}) == 6
    assert "b2.mp4: its group" in caplog.text


def test_a_loader_with_its_own_collate_fn_goes_on_where_it_stopped(make_config, tmp_path):
    trainer = plugin("Collating", train_batch_size=2, guidance_loss_scale=1)
    train(make_config(trainer, max_train_steps=3, output_dir=tmp_path / "whole"))
    train(make_config(trainer, max_train_steps=3), callback=stop_at(1))
    train(make_config(trainer, max_train_steps=3))
    assert SEEN[:3] == SEEN[3:]


def turns(make_config, **run):
    student = plugin("Stateful", name="student", training_step_interval=2, validation_prompts=["red"])
    critic = plugin("Stateful", name="critic", training_step_interval=2, training_step_offset=1)
    critic |= {"attn_config": {"adapters": ["critic"]}, "optimizer": {"learning_rate": 0.02, "lr_scheduler": "linear"}}
    return make_config(student, critic, adapters={"critic": {"rank": 2, "helper": True}}, max_train_steps=6, **run)


def test_trainers_take_turns_with_their_own_optimizers_and_state_and_resume_bit_for_bit(make_config, tmp_path):
    whole = train(turns(make_config, output_dir=tmp_path / "whole"))
    assert [(name, step) for name, step, _ in SEEN] == list(zip(["critic", "student"] * 3, range(1, 7), strict=True))
    assert [1 - head for *_, head in SEEN[:2]] == pytest.approx([0.02, 1e-4], rel=0.01)  # Adam's first step
    rates = [line.get("critic/lr") for line in read_metrics(whole.output_dir)]
    assert rates == pytest.approx([0.02, None, 0.02 * 2 / 3, None, 0.02 / 3, None])

    train(turns(make_config), callback=stop_at(3))
    resumed = train(turns(make_config))
    states = [load_file(result.checkpoint / "tensors.safetensors") for result in (whole, resumed)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert any(".critic." in name for name in states[0])

    folder = resumed.output_dir
    assert list(resumed.loras) == ["default"]
    assert not [path for path in folder.rglob("*critic*") if "validation" not in path.parts]
    assert "critic" not in (folder / "README.md").read_text()
    assert list(load_file(folder / "extra_weights.safetensors")) == ["trainers.student.head"]
    assert "extra_weights.safetensors" in (folder / "README.md").read_text(encoding="utf-8")
    assert sample(folder)[0].read_bytes() == (folder / "validation/student/step-6/sample-00.mp4").read_bytes()


def test_each_optimizer_clips_its_own_gradients(make_config):
    def trainer(name, limit):
        optimizer = SGD | {"learning_rate": 1.0, "max_grad_norm": limit}
        return SMALL | {"name": name, "attn_config": {"adapters": [name]}, "optimizer": optimizer}

    config = make_config(trainer("a", 1e-4), trainer("b", 0), adapters={"a": {}, "b": {}}, max_train_steps=1)
    result = train(config)
    moved = {
        name: torch.cat([weight.flatten() for key, weight in load_file(path).items() if "lora_B" in key]).norm().item()
        for name, path in result.loras.items()
    }
    assert moved == pytest.approx({"a": 1e-4, "b": read_metrics(result.output_dir)[0]["b/grad_norm"]}, rel=0.01)


def test_an_optimizer_cannot_own_a_shared_adapter(make_config):
    with pytest.raises(ConfigError, match=r"trainers\.1\.optimizer: cannot own the adapter 'default'"):
        train(make_config({}, {"optimizer": {}}))


def test_state_that_would_need_pickling_is_refused_before_the_first_step(make_config):
    with pytest.raises(CheckpointError, match=r"Unsavable\._extra_state.* holds a Random"):
        train(make_config(plugin("Unsavable")))
    assert not SEEN


def test_validation_has_its_own_processors(make_config):
    sparse = {"attention": {"type": "frames", "window": 0}}
    trainers = [
        {"name": name, "validation_prompts": ["red"], "resolution": 32, **keys}
        for name, keys in {"a": {}, "b": {"attn_config": sparse}, "c": {"validation_attn_config": sparse}}.items()
    ]
    folder = train(make_config(*trainers, max_train_steps=1)).output_dir
    dense, trained, validated = ((folder / f"validation/{name}/step-1/sample-00.mp4").read_bytes() for name in "abc")
    assert dense != trained == validated
    assert json.loads((folder / "attn_configs/c.json").read_text())["attention"] == {"type": "dense"}
