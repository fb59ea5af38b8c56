"""The planner: against real runs, and on the released model's dimensions."""

import json
import logging
from contextlib import nullcontext

import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import load_file

from h3core import ConfigError, load_config, sample, train
from h3core.cli import main
from h3core.custom_modules import PlainMLP
from h3core.data.conditions import Prompt
from h3core.data.encoders.text import TextEncoder
from h3core.device import GIB, cgroup_limits, peak_of_tensors
from h3core.engine.optim.optimization import Optimization
from h3core.engine.planning.costs.meter import Meter
from h3core.engine.planning.jobs import plan_from_samples
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import encode_data, scan_data
from h3core.engine.step_metrics import StepReporter
from h3core.weights.pretrained import Pretrained
from h3core.weights.shards import Shards, open_tensors
from tests.simulated_card import is_simulated
from tests.simulated_card.sizes import without_values
from tests.support import TRANSFORMER, random_inputs, stock_only, stock_pipeline

pytestmark = pytest.mark.usefixtures("shared_cache")

BASELINE_FLOPS = {"480x832": 3.23e15, "768x1344": 13.73e15}  # stock diffusers, checkpointed
CHUNKED = {"mlp": {"type": "chunked", "chunk_size": 256}}


@pytest.fixture
def plan(capsys):
    def run(arguments):
        assert main(["plan", "--json", *arguments.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("clip", "arguments", "share", "expected"),
    [
        ("480x832", "64 --keep attention", 0.87, {"keep": "attention", "offloaded_blocks": 0, "streamed_blocks": 0}),
        ("768x1344", "80 memory.offload_activations=false memory.stream_blocks=false", 0.92, {"keep": "mixed"}),
        ("480x832", "16", 0.87, {"keep": "attention"}),
        ("768x1344", "24", 0.85, {"keep": "attention"}),
        ("768x1344", "80 trainers.0.attn_config.attention=frames", 0.45, {}),
    ],
)
def test_the_released_model_meets_its_targets(plan, clip, arguments, share, expected):
    result = plan(f"--resolution {clip} --frames 124 --budget-gib {arguments}")
    assert result["rows"] == {"480x832": 15_100, "768x1344": 37_966}[clip]
    assert result["fits"]
    assert result["device_gib"] <= float(arguments.split()[0])
    assert 0.3 < result["step_flops"] / BASELINE_FLOPS[clip] <= share
    assert result["settings"].items() >= (expected | {"quantize": None, "fold_adaln": True}).items()


def test_keeping_inputs_and_what_is_said_when_nothing_fits(plan):
    result = plan("--resolution 480x832 --budget-gib 80 --keep inputs")
    assert 50 * 15_100 * 5376 * 2 / GIB < result["activation_gib"] <= 10.5
    result = plan("--resolution 480x832 --budget-gib 24 --host-budget-gib 12")
    assert (result["fits"], result["settings"]["quantize"]) == (False, None)
    assert "memory.host_budget_gib: 2" in result["advice"][0]
    assert "memory.quantize: int8" in result["advice"][1]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    MiniMaxH3Transformer3DModel(**TRANSFORMER | {"num_layers": 6}).save_pretrained(
        path := tmp_path_factory.mktemp("deep")
    )
    return path


def planned(config):
    return plan_from_samples(encode_data(scan_data(make_blueprint(load_config(config)))))


def peak_of_real_tensors(config):
    """By the allocator's own records, from before the weights load to the end of the second step."""
    with peak_of_tensors(torch.device("cpu")) as peak:
        train(config)
    return peak[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="measures a run on the CPU")
@pytest.mark.parametrize(
    ("keep", "attn_config", "options"),
    [
        ("inputs", CHUNKED, {}),
        ("attention", {}, {"lora": {"rank": 16, "blocks": [2, 4]}}),
        ("all", {"overrides": [{"blocks": [0, 3], **CHUNKED}]}, {"lora": None}),
    ],
)
def test_the_planned_peak_is_within_a_tenth_of_a_real_runs(make_config, deep, keep, attn_config, options):
    trainer = {"resolution": 384, "max_train_samples": 1, "attn_config": attn_config, "train_batch_size": 2}
    config = make_config(trainer, transformer_path=deep, memory={"keep": keep}, **options)
    chosen = planned(config)
    assert chosen.device_bytes == pytest.approx(peak_of_real_tensors(config), rel=0.1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="measures a run on the CPU")
def test_a_trainers_declared_needs_are_planned_and_unknown_ones_cautiously(make_config, deep):
    def config(name):
        trainer = {"trainer_name": f"tests.trainers.plugins:{name}", "resolution": 192, "max_train_samples": 1}
        return make_config(trainer, transformer_path=deep)

    declared, unknown = planned(config("DeclaredThreePasses")), planned(config("UndeclaredThreePasses"))
    real = peak_of_real_tensors(config("DeclaredThreePasses"))
    assert declared.device_bytes == pytest.approx(real, rel=0.1)
    assert "may be higher" not in str(declared)
    assert "may be higher" in str(unknown)
    assert unknown.device_bytes > 0.9 * (real - 2**23)  # it has no teacher


def test_the_planned_flops_are_a_real_steps(make_config, deep, monkeypatch):
    monkeypatch.setattr("h3core.engine.training.measure_merges", lambda *_: {})  # the report's work, and no step's
    config = make_config({"max_train_samples": 1, "attn_config": CHUNKED}, transformer_path=deep, max_train_steps=1)
    chosen = planned(config)
    with Meter() as meter:
        train(config | {"trainers": [config["trainers"][0] | {"attn_config": {}}]})  # no self-test's FLOPs
    assert chosen.to_dict()["step_flops"] == pytest.approx(meter.flops, rel=0.02)


def test_training_follows_its_budget_and_gives_the_same_lora(make_config, deep, tmp_path, caplog):
    def config(name, **memory):
        return make_config(
            {"resolution": 128, "validation_prompts": []},
            transformer_path=deep,
            memory=memory,
            output_dir=tmp_path / name,
        )

    lean, rich = (planned(config("x", keep=keep)).to_dict()["device_gib"] for keep in ("inputs", "all"))
    with caplog.at_level(logging.INFO, "h3core"):
        between = train(config("between", budget_gib=(lean + rich) / 2))
    assert "keep attention in" in caplog.text
    assert "keep all in" in caplog.text
    away = train(config("away", keep="attention", stream_blocks=True, offload_activations=True))
    torch.testing.assert_close(load_file(between.loras["default"]), load_file(away.loras["default"]))
    with pytest.raises(ConfigError, match=r"(?s)Nothing fits.*It fits with memory\.budget_gib"):
        train(config("tight", budget_gib=0.001))


class NeedsValues(PlainMLP):
    exact = False

    def forward(self, ff, hidden_states, layout):
        return ff(hidden_states) / hidden_states.abs().max().item()


def test_a_processor_that_cannot_be_traced_keeps_inputs(make_config, caplog):
    with caplog.at_level(logging.INFO, "h3core"):
        train(make_config({"attn_config": {"mlp": "tests.engine.test_planner:NeedsValues"}}, memory={}))
    assert "cannot be traced" in caplog.text
    assert "keep inputs in 2 blocks" in caplog.text


def test_a_lora_trained_folded_loads_on_the_stock_model(make_config, checkpoint, tmp_path):
    options = {"optimizer": {"name": "torch.optim:SGD", "learning_rate": 10.0}, "max_train_steps": 3}
    outputs = []
    for fold in (True, False):
        result = train(make_config(memory={"fold_adaln": fold}, output_dir=tmp_path / str(fold), **options))
        pipeline = stock_pipeline(checkpoint)
        base = pipeline.transformer(**stock_only(random_inputs())).sample
        pipeline.load_lora_weights(str(result.output_dir), use_safetensors=True)
        outputs.append(pipeline.transformer(**stock_only(random_inputs())).sample - base)
    assert 0 < (outputs[0] - outputs[1]).norm() < 0.01 * outputs[1].norm()


def test_a_fine_tune_on_a_shrunken_base_exports_whole(make_config, checkpoint):
    memory = {"fold_adaln": True, "quantize": "int8", "stream_blocks": True}
    result = train(make_config({"validation_prompts": ["red"]}, lora=None, trainable_modules=[".to_q"], memory=memory))
    base, exported = (
        Shards(checkpoint / "transformer"),
        MiniMaxH3Transformer3DModel.from_pretrained(result.transformer).state_dict(),
    )
    changed = [name for name in base if not torch.equal(base[name], exported[name])]
    assert changed == [f"transformer_blocks.{index}.attn.to_q.weight" for index in (0, 1)]


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"lora": {"target_modules": ["adaln_proj"]}, "memory": {"fold_adaln": True}}, "memory.fold_adaln"),
        ({"lora": None, "memory": {"quantize": "nf4"}}, "memory.quantize"),
        ({"memory": {"keep": "all", "offload_activations": True}}, "memory.offload_activations"),
    ],
)
def test_settings_that_cannot_work_are_refused(make_config, options, key):
    with pytest.raises(ConfigError) as caught:
        train(make_config(**options))
    assert caught.value.key == key


def test_frame_attention_is_recorded_and_sampled(make_config):
    attention = {"type": "frames", "frames": ["first", -1], "window": 0}
    result = train(make_config({"attn_config": {"attention": attention}, "validation_prompts": ["red"]}))
    with open_tensors(result.loras["default"]) as file:
        assert json.loads(file.metadata()["h3core"])["attn_configs"]["audio_video"]["attention"] == attention
    expected = (result.output_dir / "validation/audio_video/step-2/sample-00.mp4").read_bytes()
    assert sample(result.output_dir)[0].read_bytes() == expected
    assert sample(result.output_dir, ["trainers.0.attn_config.attention=dense"])[0].read_bytes() != expected


def test_a_step_reads_from_the_device_once(make_config, monkeypatch):
    """`meta` tensors have no values, so a trace proves that forward and backward read none. This covers the rest."""
    reads = []

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "__bool__", "__float__", "cpu", "numpy"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    def watched(function):
        def run(*args):
            with Reads():
                return function(*args)

        return run

    monkeypatch.setattr(StepReporter, "report", watched(StepReporter.report))
    for name in ("reduce", "step"):
        monkeypatch.setattr(Optimization, name, watched(getattr(Optimization, name)))
    train(make_config({"train_batch_size": 2}, {"trainer_name": "video_only"}, max_train_steps=3))
    assert reads == ["tolist"] * 3


@torch.no_grad()
def test_the_text_encoder_holds_one_layer_and_equals_the_stock_one(checkpoint):
    captions = ["a red circle", " ", "<d>长 and longer</d> " * 9]
    encoder, pipeline = (
        TextEncoder(Pretrained(str(checkpoint)), torch.device("cpu"), torch.float32),
        stock_pipeline(checkpoint),
    )
    for caption, ours in zip(captions, encoder([Prompt(caption) for caption in captions]), strict=True):
        theirs = pipeline(prompt=caption, height=32, width=32, num_inference_steps=2)
        torch.testing.assert_close(ours["embeds"], theirs.get("prompt_embeds")[0])
    held = sum(weight.numel() for weight in encoder.stack.parameters() if not weight.is_meta)
    assert held == sum(weight.numel() for weight in pipeline.text_encoder.model.language_model.layers[0].parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("memory", [{"keep": "attention"}, {"stream_blocks": True, "offload_activations": True}])
def test_a_gpu_run_stays_near_its_plan(make_config, deep, memory):
    config = make_config(
        {"resolution": 768, "attn_config": CHUNKED}, transformer_path=deep, memory=memory, mixed_precision="bf16"
    )
    chosen = planned(config)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with without_values() if is_simulated() else nullcontext():  # which would take a minute at this size
        train(config)
    workspaces = 128 * 2**20
    assert torch.cuda.max_memory_allocated() - before < 1.1 * chosen.device_bytes + workspaces


def test_sampling_is_planned_without_the_training_state(make_config):
    config = make_config({"validation_prompts": ["red"], "validation_num_frames": 5}, lora=None)
    needed = planned(config).to_dict()["device_gib"]
    folder = train(config).output_dir
    assert sample(folder, [f"memory.budget_gib={needed / 2}"])[0].is_file()


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/job/task", {"job/memory.max": "1000", "job/task/memory.max": "max"}),
        ("3:cpu:/\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_containers_memory_limit_is_found(tmp_path, listing, files):
    for name, text in ({"proc/self/cgroup": listing} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_limits(tmp_path) == [1000]
