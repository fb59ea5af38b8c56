"""Real processes over gloo on loopback, against one process with the same global batch."""

import json
import socket
import sys

import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel

from h3core import ConfigError, train
from h3core.cli import main
from h3core.config.schema import to_plain
from h3core.mini.scorer import load_clip
from h3core.weights.shards import Shards
from tests.support import ROOT, TRANSFORMER, draw_clip, read_metrics, run_python

GLOBAL_BATCH, STEPS = 4, 4
pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Rows that no number of processes divides, two buckets, a silent clip, and 4 heads."""
    folder = tmp_path_factory.mktemp("uneven")
    draw_clip(folder / "clips" / "a.mp4", "a red circle bounces x")
    draw_clip(folder / "clips" / "b.mp4", "blue", num_frames=5, colour="blue")
    draw_clip(folder / "clips" / "c.mp4", "green and mute", colour="green", sound=False)
    torch.manual_seed(2)
    MiniMaxH3Transformer3DModel(**TRANSFORMER | {"num_attention_heads": 4, "ffn_dim": 177}).save_pretrained(
        folder / "model"
    )
    return folder


@pytest.fixture
def config_for(make_config, uneven, tmp_path):
    def make(name, kind, processes=1, trainer="Watched", parallel=None, **options):
        batch = GLOBAL_BATCH * (parallel or {}).get("sequence", 1) // processes
        common = {"dataset_name": uneven / "clips", "train_batch_size": batch, "health_samples": 1}
        # Whether a sample gets a second or third forward pass differs between the processes.
        first = {"trainer_name": f"tests.parallel_worker:{trainer}", "max_train_steps": STEPS, "name": "first"}
        first |= {"guidance_loss_min_level": 0.5, "audio_anchor_weight": 0.5, "validation_prompts": ["red", "blue"]}
        first["attn_config"] = {"routing": {"share": 0.6, "blocks": [0, 0] if kind == "lora" else [1, 1]}}
        first |= {"preservation_prompts": ["red circle", "circle"], "preservation_num_inference_steps": 2}
        first |= {"health_prompts": ["red circle"]}
        editing = {"guide_from": {"tests.parallel_worker:inverted": 0.5}, "given_box": 0.4, "given_sound": 0.2}
        second = {"trainer_name": "video_only", "training_step_interval": 2, "guidance_loss_scale": 1}
        second["attn_config"] = {"attention": "frames", "mlp": {"type": "chunked", "chunk_size": 16}}
        run = {"output_dir": tmp_path / name, "transformer_path": uneven / "model", "max_train_steps": STEPS}
        # Adam's default epsilon would blow up the rounding in a gradient that is all but zero.
        run["optimizer"] = {"learning_rate": 1e-2, "adam_epsilon": 1e-4, "lr_scheduler": "linear", "max_grad_norm": 0.1}
        run |= {"parallel": parallel or {}, "ema_decay": 0.5, "checkpointing_steps": 2, "memory": {"keep": "attention"}}
        run["memory"] |= {"offload_optimizer": processes > 1, "offload_activations": True}
        if kind == "lora":
            run["adapters"], second["attn_config"]["adapters"] = {"rare": {"rank": 2}}, ["rare"]
        else:
            run |= {"lora": None, "optimizer": run["optimizer"] | {"learning_rate": 1e-3}}
        return make_config(common | first | editing, common | second | editing, **run | options)

    return make


def torchrun(tmp_path, processes, configs):
    """With an empty cache, which the processes fill together."""
    (tmp_path / "configs.json").write_text(json.dumps(to_plain(configs)))
    command = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        processes,
    ]
    env = {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": "", "H3CORE_CACHE": str(tmp_path / "cache")}
    done = run_python(*command, "-m", "tests.parallel_worker", tmp_path / "configs.json", env=env)
    return [done.returncode], done.stderr[-8000:]


def launch(tmp_path, processes, configs):
    """Without a launcher, so that nothing but the processes themselves can end one another."""
    (tmp_path / "configs.json").write_text(json.dumps(to_plain(configs)))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(processes)}
    env |= {"LOCAL_WORLD_SIZE": str(processes), "ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    done = run_python("-m", "tests.parallel_worker", tmp_path / "configs.json", processes, env=env)
    logs = "\n".join(log.read_text()[-4000:] for log in sorted(tmp_path.glob("rank-*.log")))
    assert done.returncode == 0, done.stderr + logs
    return json.loads((tmp_path / "codes.json").read_text()), logs


def about(value, rel):
    # A preservation loss starts near 1e-8, as the difference of two almost equal predictions.
    return value if value is None else pytest.approx(value, rel=rel, abs=1e-10)


def assert_same_run(folder, alone):
    for part in ("", "validation"):
        for theirs, ours in zip(read_metrics(folder / part), read_metrics(alone / part), strict=True):
            for line in (theirs, ours):
                line.pop("step_time_s", None), line.pop("peak_memory_gib", None), line.pop("peak_reserved_gib", None)
            assert theirs == {name: about(value, 1e-4 if part else 1e-5) for name, value in ours.items()}, folder.name
    titles = [root / f"validation/first/step-{STEPS}/titles.json" for root in (folder, alone)]
    assert titles[0].read_text() == titles[1].read_text()
    clips = [load_clip(path.with_name("sample-01.mp4")).frames.astype(float) for path in titles]
    assert abs(clips[0] - clips[1]).mean() < 2
    results = [path for pattern in ("transformer/*.safetensors", "**/pytorch_lora*") for path in alone.glob(pattern)]
    assert results
    for path in results:
        theirs, ours = (dict(Shards(root, files=[root / path.relative_to(alone)])) for root in (folder, alone))
        torch.testing.assert_close(theirs, ours, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("processes", "layouts"),
    [
        (2, [("lora", 1, 1), ("lora", 2, 1), ("lora", 1, 2), ("full", 1, 1)]),
        (4, [("lora", 4, 2), ("full", 2, 2)]),
    ],
    ids=["replicas, shards, sequence", "shards or hybrid shards, with sequence"],
)
def test_every_layout_equals_one_process(config_for, tmp_path, processes, layouts):
    alone = {kind: train(config_for(kind, kind)).output_dir for kind in ("lora", "full")}
    runs = {layout: "-".join(map(str, layout)) for layout in layouts}
    configs = [
        config_for(name, kind, processes, parallel={"shard": shard, "sequence": sequence})
        for (kind, shard, sequence), name in runs.items()
    ]
    if processes == 2:
        # One more goes on from one process's checkpoint, and one drops a step that only one process finds broken.
        train(config_for("grown", "full"), callback=lambda progress: progress.step == 2 and progress.save_and_stop())
        configs.append(config_for("grown", "full", 2, parallel={"shard": 2}))
        poisoned = train(config_for("poisoned-alone", "lora", trainer="Poisoned")).output_dir
        configs.append(config_for("poisoned", "lora", 2, "Poisoned", parallel={"shard": 2}))
        configs += [config_for(f"flaky-{n}", "lora", 2, "Flaky", parallel={"shard": n}) for n in (1, 2)]
    codes, output = (torchrun if processes == 2 else launch)(tmp_path, processes, configs)
    assert set(codes) == {0}, output

    for (kind, shard, sequence), name in runs.items():
        assert_same_run(tmp_path / name, alone[kind])
        held = [json.loads((tmp_path / name / f"held-{rank}.json").read_text()) for rank in range(processes)]
        assert {(each["world"], each["weight_rows"]) for each in held} == {(processes, 128 // shard)}
        assert len({each["seed"] for each in held}) == processes // sequence
        whole = json.loads((alone[kind] / "held-0.json").read_text())["rows"]
        assert sum(each["rows"] for each in held[-sequence:]) == whole
    sampled = [len(json.loads((tmp_path / runs[layouts[0]] / f"sampled-{r}.json").read_text())) for r in (0, 1)]
    assert sampled == ([1, 1] if processes == 2 else [2, 2])
    if processes == 2:
        for shard in (1, 2):
            steps = sorted(path.name for path in (tmp_path / f"flaky-{shard}").glob("validation/first/step-*"))
            assert steps == [f"step-{STEPS}"]  # that of step 0 failed on the second process alone
        assert_same_run(tmp_path / "grown", alone["full"])
        assert_same_run(tmp_path / "poisoned", poisoned)
        assert [line.get("dropped") for line in read_metrics(poisoned)] == [None, 1, None, None]
    else:
        shrunk = tmp_path / runs["full", 2, 2]  # its sharded checkpoint resumes on one process
        (shrunk / "checkpoints" / f"step-{STEPS}" / "part1-tensors.safetensors").unlink()
        assert_same_run(train(config_for(shrunk.name, "full")).output_dir, alone["full"])


def test_when_one_process_dies_the_other_exits(config_for, tmp_path):
    codes, output = launch(tmp_path, 2, [config_for("run", "lora", 2, "Mortal")])
    assert codes == [1, 9]
    assert "Another process of this run has died" in output


def test_when_one_process_cannot_read_its_data_all_save_the_last_finished_step(make_config, tmp_path):
    trainer = {"trainer_name": "tests.parallel_worker:Starved", "num_frames": 5}
    codes, output = launch(tmp_path, 2, [make_config(trainer, max_train_steps=3, parallel={"shard": 2})])
    assert codes == [1, 1]
    assert "the share is gone" in output
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-1"]


def test_a_validation_that_fails_within_a_shared_pass_stops_the_run_with_its_cause_and_a_checkpoint(
    config_for, tmp_path
):
    codes, output = launch(tmp_path, 2, [config_for("run", "lora", 2, "FailsInPass", parallel={"shard": 2})])
    assert 0 not in codes
    assert "Process 1 failed within a pass that others share: OutOfMemoryError: simulated" in output
    assert "Training goes on" not in output
    assert (tmp_path / "run" / "checkpoints" / f"step-{STEPS}" / "state.json").is_file()


@pytest.mark.parametrize(
    ("overrides", "key", "reason"),
    [
        (["parallel.shard=2"], "parallel.shard", "has 1 process"),
        (["parallel.sequence=2"], "parallel.sequence", "3 heads"),
        (["parallel.shard=4", "parallel.sequence=3"], "parallel.sequence", "must divide shard"),
        (["parallel.shard=2", "memory.quantize=fp8"], "memory.quantize", "cannot be sharded"),
        (["parallel.shard=2", "lora=null", "optimizer.name=adafactor"], "optimizer.name", "need adamw"),
        (
            ["parallel.sequence=3", "trainers.0.attn_config.attention=tests.extensions:GatedAttention"],
            "trainers.0.attn_config",
            "splits = True",
        ),
    ],
)
def test_a_layout_that_cannot_work_is_refused(make_config, overrides, key, reason):
    with pytest.raises(ConfigError, match=reason) as caught:
        train(make_config(), overrides)
    assert caught.value.key == key


def test_a_full_fine_tune_fits_one_node_with_the_optimizers_state_on_the_host(capsys):
    def plan(arguments):
        config = str(ROOT / "configs" / "overfit.yaml")
        assert main(["plan", "--config", config, "--gpu", "h100", "--json", *arguments.split()]) == 0
        return json.loads(capsys.readouterr().out)

    node = plan("--host-budget-gib 110 --resolution 480x832 parallel.shard=8")
    assert (node["fits"], node["settings"]["offload_optimizer"]) == (True, True)
    weights, moments = (33.1e9 * size / 8 / 2**30 for size in (10, 8))  # bf16, and float32 masters and gradients
    assert weights < node["device_gib"] <= 73
    assert moments < node["host_gib"] <= 110
    many = plan("parallel.shard=64 parallel.sequence=8")
    assert (many["fits"], many["settings"]["offload_optimizer"]) == (True, False)
    assert 10.1e15 / 8 < many["step_flops"] < 13.8e15 * 1.3 / 8
