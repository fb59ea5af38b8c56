"""What h3core does only on CUDA: the allocator, pinned memory, tuning, decoding, and a card that is full."""

import json
import os
import subprocess
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from h3core import CheckpointError, ConfigError, DataError, TrainingError, device, preprocess, train
from h3core.cli import main
from h3core.custom_modules import AttnConfig, ChunkedMLP
from h3core.custom_modules.memory import pinning
from h3core.custom_modules.memory.compiling import Compiler
from h3core.custom_modules.memory.host import HostTensor, pinned_pool
from h3core.custom_modules.processors.attention import DenseAttention
from h3core.custom_modules.tuning import bench, choosing
from h3core.data.cache.store import Cache
from h3core.data.encoders.vaes import VideoEncoder
from h3core.engine.stages import tuning
from h3core.sampling import Latents
from h3core.trainers import AudioVideoTrainer
from h3core.trainers.shared import SharedModules
from h3core.weights import side_models
from h3core.weights.pretrained import MINI_FOLDER, Pretrained
from tests.custom_modules.test_transformer import twins
from tests.support import ROOT, random_inputs, read_metrics

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_cache")]
CUDA, MIB = torch.device("cuda"), 2**20


def take_more_than_the_card_has(*_, **__):
    torch.empty(2 * torch.cuda.get_device_properties(0).total_memory, dtype=torch.uint8, device=CUDA)


@pytest.fixture
def small(make_config):
    """`make_config` in bf16, at the least size."""

    def make(trainer=(), **run):
        return make_config({"num_frames": 5, "resolution": 32, **dict(trainer)}, **{"mixed_precision": "auto"} | run)

    return make


SPLITTING = """
import sys, torch
torch.cuda.init()  # as importing bitsandbytes does
from h3core.device import allocator
allocator.host_system = lambda: sys.argv[1]
allocator.configure_allocator()
torch.empty(2**28, dtype=torch.uint8, device="cuda")
held = torch.empty(2**20 + 1, dtype=torch.uint8, device="cuda")  # would take a piece of the block just freed
torch.cuda.empty_cache()
print(torch.cuda.memory_snapshot()[0]["is_expandable"], torch.cuda.memory_reserved() < 2**26)
"""


@pytest.mark.parametrize("system", ["linux", "windows"] if device.host_system() == "linux" else ["windows"])
def test_a_small_tensor_holds_no_large_block_although_an_import_has_started_cuda(system):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")}
    ended = subprocess.run([sys.executable, "-c", SPLITTING, system], cwd=ROOT, env=environment, capture_output=True)
    assert ended.stdout.decode().split() == [str(system == "linux"), "True"], ended.stderr


def test_as_on_windows_the_allocator_is_capped_for_a_run(monkeypatch):
    monkeypatch.setattr(device.allocator, "host_system", lambda: "windows")
    device.release_memory()
    free, _ = torch.cuda.mem_get_info()
    with device.capped_memory(CUDA), pytest.raises(torch.OutOfMemoryError):
        torch.empty(free - 100 * MIB, dtype=torch.uint8, device=CUDA)
    assert torch.cuda.get_per_process_memory_fraction() == 1


def test_a_card_before_ampere_is_refused(small, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (7, 5))
    with pytest.raises(ConfigError, match=r"compute capability 7\.5"):
        train(small())


def test_a_process_that_was_set_up_for_the_cpu_is_told_so():
    assert "torch sees a GPU" in device.why_no_gpu()


@pytest.mark.parametrize(
    ("limit", "can_pin", "pinned", "words"),
    [
        (8 * MIB, True, [True, False], "at its limit"),
        (0, True, [False] * 2, "turned off"),
        (2**30, False, [False] * 2, "No more"),
    ],
)
def test_what_cannot_be_pinned_is_pageable_and_comes_back_whole(monkeypatch, caplog, limit, can_pin, pinned, words):
    if not can_pin:
        monkeypatch.setattr(pinning, "allocate_pinned", take_more_than_the_card_has)
    tensor = torch.randn(3 * MIB, device=CUDA)  # pieces of 8 and 4 MiB
    with pinned_pool(limit):
        on_host = HostTensor(tensor, CUDA)
        assert [piece.is_pinned() for piece in on_host.pieces] == pinned
        assert torch.equal(on_host.take(), tensor)
    assert caplog.text.count(words) == 1


@pytest.mark.parametrize(("held", "dtype", "most_off"), [(False, torch.float16, 1), (True, torch.bfloat16, 8)])
def test_video_is_decoded_in_fp16_unless_a_trainer_holds_the_vaes(held, dtype, most_off):
    latents = Latents(torch.randn(24, 7, 4, 4), torch.randn(2, 32, 37))
    shared, exact = (
        SharedModules(Pretrained("mini"), Cache(None), torch.device(name), dtype)
        for name, dtype in (("cuda", torch.bfloat16), ("cpu", torch.float32))
    )
    vaes, dtypes = [shared.vae, shared.audio_vae] if held else [], set()

    def note(module, _, output):
        if type(module).__name__ == "MiniMaxH3VideoTransformerBlock":
            dtypes.add(module.attn.to_q.weight.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        clip = shared.decode(latents)
    assert dtypes == {dtype}
    assert np.abs(clip.frames.astype(int) - exact.decode(latents).frames).max() <= most_off
    assert [vae.device.type for vae in vaes] == ["cpu"] * len(vaes)


def test_tuning_passes_over_a_wrong_kernel_and_a_resumed_run_keeps_its_record(small, monkeypatch, caplog, tmp_path):
    attend = DenseAttention.attend

    def wrong_when_long(self, query, key, value, layout):
        output = attend(self, query, key, value, layout)
        return 2 * output if self.backend == "_native_efficient" and layout.num_rows > 250 else output

    caplog.set_level("INFO", "h3core")
    monkeypatch.setattr(DenseAttention, "attend", wrong_when_long)
    monkeypatch.setattr(choosing, "INT8_GAIN", -100)  # so that the timings do not decide
    monkeypatch.setattr(tuning, "tune", lambda job: choosing.tune(job, seconds=0.3))
    memory = {"quantize": "int8_convrot", "int8_products": "auto", "budget_gib": 10**4}
    config = small({"attn_config": {"attention": {"backend": "auto"}}}, memory=memory, cache_dir=tmp_path / "cache")
    train(config)
    assert "_native_efficient attention, int8 products none: not used, ProcessorError" in caplog.text
    assert "more than this GPU has free" in caplog.text
    monkeypatch.setattr(tuning, "tune", None)
    train(config | {"max_train_steps": 3, "cache_dir": tmp_path / "other-cache"})
    assert caplog.text.count("int8 products: all") == 2


def test_a_run_goes_on_with_the_defaults_if_tuning_fills_the_card(small, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(bench.BlockBench, "run", take_more_than_the_card_has)
    assert train(small(cache_dir=tmp_path / "cache")).status == "completed"
    assert "A block could not be timed (OutOfMemoryError" in caplog.text


def test_a_full_fine_tune_with_mixed_sizes_and_its_optimizer_on_the_host(small, clips):
    photos = {
        "trainer_name": "video_only",
        "dataset_name": clips,
        "resolution": 32,
        "num_frames": 1,
        "health_samples": 0,
    }
    config = small({"attn_config": {"mlp": "chunked"}}, lora=None, ema_decay=0.5, memory={"offload_optimizer": True})
    config["trainers"].append(photos)
    train(config)
    lines = read_metrics(train(config | {"max_train_steps": 3}).output_dir)
    assert [0 < line["grad_norm"] < 100 for line in lines] == [True] * 3
    assert 0 < lines[-1]["peak_memory_gib"] <= lines[-1]["peak_reserved_gib"]


def test_a_full_card_is_explained_wherever_it_is_met(small, monkeypatch, tmp_path):
    monkeypatch.setattr(AudioVideoTrainer, "forward_step", take_more_than_the_card_has)
    with pytest.raises(TrainingError, match=r"(?s)OutOfMemoryError.*Lower memory\.budget_gib"):
        train(small())
    monkeypatch.setattr(VideoEncoder, "__call__", take_more_than_the_card_has)
    with pytest.raises(DataError, match=r"(?s)Encoding video failed at .*out of memory.*Finished work is kept"):
        preprocess(small(cache_dir=tmp_path / "empty"))

    class TooLarge:
        from_pretrained = take_more_than_the_card_has

    monkeypatch.setattr(side_models, "look_up", lambda *_: (1, MINI_FOLDER / "processor"))
    monkeypatch.setattr("transformers.AutoProcessor.from_pretrained", lambda *_, **__: None)
    with pytest.raises(CheckpointError, match=r"does not fit the GPU.*smaller --model"):
        side_models.load("large", "--model", TooLarge, torch.bfloat16)


def test_plan_times_the_card_that_is_there(small, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(json.dumps(small(), default=str))
    assert main(["plan", "--config", str(tmp_path / "run.yaml"), "--json"]) == 0
    assert min(json.loads(capsys.readouterr().out)["step_seconds"]) > 0


class Dropping(ChunkedMLP):
    def forward(self, ff, hidden_states, layout):
        return torch.nn.functional.dropout(ff(hidden_states), 0.5)


# On CUDA the backward pass has a thread of its own, in which coverage sees nothing.
@pytest.mark.parametrize("own_thread", [True, False])
def test_a_recomputed_chunk_draws_what_it_drew_before(own_thread):
    _, model = twins(dtype=torch.float32)
    model.cuda().set_attn_config(AttnConfig(mlp={"type": f"{__name__}:Dropping", "chunk_size": 16}))
    drawn, dropout = [], torch.nn.functional.dropout

    def noted(rows, share, *others):
        output = dropout(rows, share, *others)
        drawn.extend([(output == 0).cpu().numpy().tobytes()] if share else [])
        return output

    with mock.patch("torch.nn.functional.dropout", noted), torch.autograd.set_multithreading_enabled(own_thread):
        model(**random_inputs(device="cuda")).sample.sum().backward()
    assert list(Counter(drawn).values()) == [2] * 6  # three chunks in each of two blocks


def test_a_full_card_is_not_taken_for_a_compiler_that_fails():
    compiler = Compiler("the steps")
    with pytest.raises(torch.OutOfMemoryError):
        compiler.run(lambda: torch.compiler.disable(take_more_than_the_card_has)())
    assert not compiler.has_failed


def test_prepare_says_what_to_do_about_a_full_card(tmp_path, monkeypatch, capsys):
    (tmp_path / "raw").mkdir()
    Image.new("RGB", (64, 64), "red").save(tmp_path / "raw" / "a.png")
    monkeypatch.setattr(side_models, "look_up", lambda *_: (1, None))
    monkeypatch.setattr("h3core.prepare.describing.Describer", take_more_than_the_card_has)
    assert main(["prepare", str(tmp_path / "raw"), str(tmp_path / "set")]) == 1
    assert "The GPU ran out of memory. Give a smaller model" in capsys.readouterr().err
