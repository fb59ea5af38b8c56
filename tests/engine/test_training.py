"""The loop, the trainers and the optimizer."""

import shutil
import threading

import accelerate
import pytest
import torch
from safetensors.torch import load_file

from h3core import ConfigError, ProcessorError, TrainingError, sample, train
from h3core.engine.launch import start_accelerator
from h3core.weights.shards import Shards
from tests.extensions import Recording
from tests.support import assemble, read_metrics

pytestmark = pytest.mark.usefixtures("shared_cache")

RECORDING = {"trainer_name": "tests.extensions:Recording"}
SGD = {"name": "torch.optim:SGD", "learning_rate": 1.0, "weight_decay": 0, "max_grad_norm": 0}
GATED = "tests.extensions:GatedAttention"


@pytest.fixture
def seen():
    Recording.seen.clear()
    return Recording.seen


def lora_of(result, name="default"):
    return load_file(result.loras[name])


def changes(result, checkpoint):
    base, trained = Shards(checkpoint / "transformer"), Shards(result.transformer)
    assert set(base) == set(trained)
    return {name: trained[name] - base[name] for name in base}


def test_two_trainers_give_the_sum_of_their_gradients(make_config, checkpoint, tmp_path):
    first = {"seed": 1, "attn_config": {"mlp": {"type": "chunked", "chunk_size": 17}}}
    second = {"seed": 2, "trainer_name": "video_only", "loss_weight": 0.5, "attn_config": {"attention": GATED}}

    def gradients(name, *trainers):  # one step of plain SGD at rate 1 subtracts exactly the gradient
        config = make_config(*trainers, lora=None, optimizer=SGD, max_train_steps=1, output_dir=tmp_path / name)
        return changes(train(config), checkpoint)

    a, b, both = gradients("a", first), gradients("b", second), gradients("both", first, second)
    torch.testing.assert_close(both, {name: a[name] + b[name] for name in a}, atol=3e-7, rtol=1e-4)
    assert b["transformer_blocks.0.attn.to_v.weight"].abs().max() > 1e-5


def test_each_named_adapter_learns_as_it_would_alone(make_config, tmp_path):
    def run(name, *adapters):
        trainers = [{"seed": ord(a), "attn_config": {"adapters": [a], "mlp": "chunked"}} for a in adapters]
        options = {"optimizer": {"learning_rate": 0.01, "max_grad_norm": 0}, "output_dir": tmp_path / name}
        return train(make_config(*trainers, adapters={a: {"rank": 2} for a in adapters}, max_train_steps=3, **options))

    together = run("together", "a", "b")
    assert together.loras["b"] == together.output_dir / "adapters" / "b" / "pytorch_lora_weights.safetensors"
    for name in "ab":
        torch.testing.assert_close(lora_of(together, name), lora_of(run(name, name), name), rtol=0, atol=0)


def test_an_idle_adapter_does_not_move(make_config):
    rare = {"training_step_interval": 2, "attn_config": {"adapters": ["rare"]}}
    folder = train(make_config({}, rare, adapters={"rare": {}}, max_train_steps=3, checkpointing_steps=1)).output_dir
    one, two, three = (
        load_file(folder / f"loras/step-{n}/adapters/rare/pytorch_lora_weights.safetensors") for n in (1, 2, 3)
    )
    torch.testing.assert_close(two, three, rtol=0, atol=0)
    assert not any(torch.equal(one[name], two[name]) for name in one if "lora_B" in name)


def test_schedule_and_metrics(make_config, seen):
    trainers = [
        RECORDING | {"name": "always", "train_batch_size": 2},
        RECORDING | {"name": "even", "training_step_interval": 2, "max_train_steps": 2, "loss_weight": 3},
    ]
    lines = read_metrics(train(make_config(*trainers, max_train_steps=6)).output_dir)
    assert [step for name, step, _ in seen if name == "even"] == [2, 4]
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in lines if "even/loss" in line] == [2, 4]
    for line in lines:
        assert line["loss"] == pytest.approx(line["always/loss"] + 3 * line.get("even/loss", 0))
        assert min(line[key] for key in ("lr", "grad_norm", "step_time_s", "peak_memory_gib")) > 0
    always = [batch for name, _, batch in seen if name == "always"]
    assert len({batch.seed for batch in always}) == 12
    assert sorted(batch.file for batch in always[3:6]) == ["blue.mp4", "mute.mp4", "red.mp4"]


@pytest.mark.parametrize(("trainer", "with_audio_loss"), [("audio_video", 2), ("video_only", 0)])
def test_audio_gets_a_loss_only_where_it_should(make_config, trainer, with_audio_loss):
    folder = train(
        make_config({"trainer_name": trainer, "debug": True, "guidance_loss_scale": 1}, max_train_steps=3)
    ).output_dir
    lines = read_metrics(folder)
    assert sum(f"{trainer}/audio_loss" in line for line in lines) == with_audio_loss
    for line in lines:
        saved = load_file(folder / "debug" / trainer / f"step-{line['step']}-sample-0.safetensors")
        video, audio = (
            (saved[f"{s}_prediction"][0] - saved[f"{s}_target"]).square().mean() for s in ("video", "audio")
        )
        assert saved["audio_hidden_states"].shape == (1, 74, 32)
        assert line["loss"] == pytest.approx(float(video + audio * (f"{trainer}/audio_loss" in line)), rel=1e-5)


def test_batch_size_and_accumulation_are_the_same_thing(make_config, tmp_path):
    batched = train(make_config({"train_batch_size": 4}, output_dir=tmp_path / "a"))
    accumulated = train(make_config({"train_batch_size": 2}, gradient_accumulation_steps=2, output_dir=tmp_path / "b"))
    torch.testing.assert_close(lora_of(batched), lora_of(accumulated), rtol=0, atol=0)


def test_clipping_and_the_reported_norm(make_config, checkpoint, tmp_path):
    def step_size(name, limit):
        result = train(
            make_config(
                lora=None, optimizer=SGD | {"max_grad_norm": limit}, max_train_steps=1, output_dir=tmp_path / name
            )
        )
        moved = torch.cat([change.flatten() for change in changes(result, checkpoint).values()])
        return moved.norm().item(), read_metrics(result.output_dir)[0]["grad_norm"]

    free, norm = step_size("free", 0)
    assert free == pytest.approx(norm, rel=1e-3)
    assert step_size("clipped", 0.05) == pytest.approx((0.05, norm), rel=1e-3)


def test_modules_by_pattern_and_rates_by_group(make_config, checkpoint):
    optimizer = {
        "learning_rate": 1e-3,
        "weight_decay": 0,
        "param_groups": [{"pattern": "transformer_blocks.1", "learning_rate": 1e-2}],
    }
    result = train(make_config(lora=None, trainable_modules=[".to_q"], optimizer=optimizer, max_train_steps=1))
    moved = {name: change.abs().max().item() for name, change in changes(result, checkpoint).items() if change.any()}
    expected = {"transformer_blocks.0.attn.to_q.weight": 1e-3, "transformer_blocks.1.attn.to_q.weight": 1e-2}
    assert moved == pytest.approx(expected, rel=0.01)  # Adam's first step is the learning rate


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"lr_warmup_steps": 2}, [0, 0.5, 1, 1]),
        ({"lr_scheduler": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"lr_scheduler": "piecewise_constant", "lr_step_rules": "1:2,0.1"}, [1, 1, 0.1, 0.1]),
        ({"scale_lr": True}, [2, 2, 2, 2]),
    ],
)
def test_learning_rates(make_config, options, rates):
    config = make_config({"train_batch_size": 2}, optimizer={"learning_rate": 1e-3, **options}, max_train_steps=4)
    assert [line["lr"] * 1e3 for line in read_metrics(train(config).output_dir)] == pytest.approx(rates)


def test_bf16_keeps_updates_that_its_rounding_would_lose(make_config, checkpoint):
    options = {"lora": None, "trainable_modules": ["norm1"], "optimizer": {"learning_rate": 1e-5}}
    result = train(make_config({"num_frames": 5, "resolution": 32}, mixed_precision="bf16", **options))
    name = "transformer_blocks.0.norm1.weight"  # all ones, where bf16's steps are 0.004 and 0.008
    master, exported = Shards(result.checkpoint, "tensors")[f"weights/{name}"], Shards(result.transformer)
    assert 1e-5 < (master - 1).abs().max() < 3e-5
    assert (exported[name].dtype, exported["proj_in.weight"].dtype) == (torch.bfloat16, torch.float32)


def test_caption_dropout_uses_the_blank_prompts_own_rows(make_config, seen):
    train(make_config(RECORDING | {"caption_dropout": 0.5, "train_batch_size": 8}))
    blank = [batch for _, _, batch in seen if batch.caption == " "]
    assert 3 <= len(blank) <= 13
    assert {len(batch.text.embeds) for batch in blank} == {1}


def test_validation_leaves_the_training_alone(make_config, tmp_path):
    trainers = [{}, {"trainer_name": "tests.extensions:FromScratch"}]
    watched = [trainer | {"validation_prompts": ["red"], "validation_interval": 1} for trainer in trainers]
    state = torch.get_rng_state()
    plain, validated = (train(make_config(*t, output_dir=tmp_path / n)) for n, t in (("a", trainers), ("b", watched)))
    torch.testing.assert_close(lora_of(plain), lora_of(validated), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "OutOfMemoryError.*\n.*chunked"),
        ("loss", "loss that is not finite"),
        ("gradient", "gradient that is not"),
    ],
)
def test_a_failed_step_is_reported_and_stops_the_run(make_config, tmp_path, fault, message):
    config = make_config({"trainer_name": "tests.extensions:Faulty", "fault": fault, "max_train_samples": 1})
    with pytest.raises(TrainingError, match=message) as caught:
        train(config, ["max_dropped_steps=1"])
    assert all(part in str(caught.value) for part in ("Step 2", "'Faulty'", "blue.mp4 (106 rows)", "GiB"))
    assert len(read_metrics(tmp_path / "run")) == 1


def test_a_failed_validation_is_reported_and_training_goes_on(make_config, caplog):
    trainer = {"trainer_name": "tests.extensions:Faulty", "fault": "validation", "validation_interval": 1}
    assert train(make_config(trainer | {"validation_prompts": ["red"]})).step == 2
    assert caplog.text.count("RuntimeError: no picture today") == 2


@pytest.mark.parametrize("method", ["start", "log", "finish"])
def test_a_failed_tracker_is_reported_and_training_goes_on(make_config, caplog, monkeypatch, method):
    monkeypatch.setattr(f"accelerate.tracking.TensorBoardTracker.{method}", lambda *_, **__: 1 / 0)
    assert len(read_metrics(train(make_config(report_to=["tensorboard"])).output_dir)) == 2
    assert caplog.text.count("Logging to tensorboard failed") == 1


def test_a_wrong_processor_stops_the_run_before_any_work(make_config, tmp_path):
    with pytest.raises(ProcessorError, match="claims to be exact"):
        train(make_config({"attn_config": {"mlp": "tests.extensions:DetachesInput"}}, cache_dir=tmp_path / "cache"))
    assert list(tmp_path.iterdir()) == []


def test_own_parameters_are_trained_exported_and_sampled(make_config):
    trainers = [
        {"attn_config": {"attention": GATED}, "validation_prompts": ["red"]},
        {"trainer_name": "tests.extensions:FromScratch"},
    ]
    folder = train(make_config(*trainers, checkpointing_steps=1, optimizer={"learning_rate": 0.1})).output_dir
    first, last = (load_file(path / "extra_weights.safetensors") for path in (folder / "loras" / "step-1", folder))
    assert sorted(name.split(".")[-1] for name in last) == ["gate", "gate", "offset"]
    assert not any(torch.equal(first[name], last[name]) for name in last)
    validated = {step: (folder / f"validation/audio_video/step-{step}/sample-00.mp4").read_bytes() for step in (0, 2)}
    assert validated[0] != validated[2]
    assert sample(folder)[0].read_bytes() == validated[2]
    assert sample(folder, step=0)[0].read_bytes() == validated[0]


def test_a_callback_stops_a_run_off_the_main_thread(make_config):
    results = []

    def callback(progress):
        if progress.step == 2:
            progress.save_and_stop()

    thread = threading.Thread(target=lambda: results.append(train(make_config(max_train_steps=9), callback=callback)))
    thread.start()
    thread.join()
    (result,) = results
    assert (result.status, result.step, result.checkpoint.name) == ("stopped", 2, "step-2")
    assert (result.checkpoint / "state.json").is_file()
    assert result.loras["default"].is_file()


@pytest.mark.parametrize(
    ("trainer", "message"),
    [({}, "exactly one sample.*gives 3"), ({"file_name": "rde.mp4"}, "Did you mean 'red.mp4'")],
)
def test_overfit_needs_one_sample(make_config, trainer, message):
    with pytest.raises(ConfigError, match=rf"trainers\.0\.file_name.*{message}"):
        train(make_config({"trainer_name": "overfit"} | trainer))


@pytest.mark.gpu
def test_trains_and_validates_in_bf16_on_the_gpu(make_config):
    trainer = {"validation_prompts": ["red"], "validation_guidance_scales": [1, 2], "attn_config": {"mlp": "chunked"}}
    result = train(make_config(trainer, mixed_precision="auto", max_train_steps=4))
    assert torch.cuda.max_memory_allocated() > 0
    assert all(weight.any() for weight in lora_of(result).values())
    assert (result.output_dir / "validation/audio_video/step-4/sample-01.mp4").is_file()


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_step_that_is_not_finite_is_dropped_and_named(make_config, caplog, fault):
    config = make_config({"trainer_name": "tests.extensions:Faulty", "fault": fault}, max_train_steps=3)
    folder = train(config, ["checkpointing_steps=1"]).output_dir
    first, second, third = (load_file(folder / f"loras/step-{n}/pytorch_lora_weights.safetensors") for n in (1, 2, 3))
    assert all(torch.equal(first[name], second[name]) and third[name].isfinite().all() for name in first)
    assert not any(torch.equal(second[name], third[name]) for name in first)
    assert [(line.get("dropped"), line["grad_norm"] is None) for line in read_metrics(folder)] == [
        (None, False),
        (1, True),
        (None, False),
    ]
    assert f"Step 2 gave a {fault} that is not finite" in caplog.text
    assert ".mp4 (" in caplog.text


def test_an_adapter_that_stays_zero_is_an_error(make_config):
    optimizer = {"param_groups": [{"pattern": "lora_B", "learning_rate": 0}]}
    with pytest.raises(TrainingError, match="'default' is still all zero after 5 steps"):
        train(make_config(max_train_steps=50, optimizer=optimizer))


def test_frozen_shared_modules_are_neither_saved_nor_put_in_training_mode(make_config):
    result = train(make_config({"trainer_name": "tests.extensions:Borrowing"}))
    own = {"trainers.Borrowing.own.weight", "trainers.Borrowing.own.bias"}
    assert set(load_file(result.output_dir / "extra_weights.safetensors")) == own
    assert not any(".vae." in name or ".teacher." in name for name in Shards(result.checkpoint, "tensors"))
    line = read_metrics(result.output_dir)[0]
    assert (line["Borrowing/teacher_trains"], line["Borrowing/own_trains"]) == (0, 1)


def test_a_figure_that_is_no_number_is_named(make_config):
    with pytest.raises(TrainingError, match=r"ext_logs\['note'\] is 'text'"):
        train(make_config({"trainer_name": "tests.extensions:Borrowing", "debug": True}))


def test_a_trainer_with_nothing_to_train_is_refused(make_config):
    with pytest.raises(ConfigError, match="would train nothing") as caught:
        train(make_config({}, {"attn_config": {"adapters": []}}))
    assert caught.value.key == "trainers.1.attn_config.adapters"
    assert train(make_config({}, {"attn_config": {"adapters": [], "attention": GATED}})).status == "completed"


def test_a_runs_own_pictures_never_become_its_data(make_config, clips, tmp_path):
    shutil.copytree(clips, tmp_path / "data" / "alice")
    trainer = {"dataset_name": tmp_path / "data", "default_caption": "x", "validation_prompts": ["red"]}
    config = make_config(trainer, output_dir=tmp_path / "data" / "alice", report_to=["wandb"])
    train(config)
    sample(config, output_dir=tmp_path / "data")
    files = [item.file for item in assemble(config).trainers[0].survey.train]
    assert files == ["alice/blue.mp4", "alice/mute.mp4", "alice/red.mp4"]


def test_without_cuda_a_run_takes_the_cpu_and_not_apples_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    if hasattr(accelerate.state, "is_mps_available"):  # accelerate 1.15
        monkeypatch.setattr(accelerate.state, "is_mps_available", lambda: True)
    else:
        monkeypatch.setattr(accelerate.state, "get_torch_accelerator_backend", lambda: ("mps", 1))
    for state in (accelerate.state.PartialState, accelerate.state.AcceleratorState):
        monkeypatch.setattr(state, "_shared_state", {})
    assert start_accelerator().device.type == "cpu"
