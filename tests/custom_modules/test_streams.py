"""Streaming and offloading under streams that punish every missing wait, and the pinned pool's limits."""

import math
import weakref

import pytest
import torch

from h3core import stock
from h3core.custom_modules.loading import empty_transformer, load_weights
from h3core.custom_modules.memory import pinning
from h3core.custom_modules.memory.host import HostTensor, pinned_pool
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.weights.source import open_source
from tests.custom_modules.lazy_streams import ComputeStream, LazyGpu, SideStream
from tests.custom_modules.test_memory import CONFIG, MIXED, folder, ours, stock_like  # noqa: F401
from tests.custom_modules.test_transformer import CHUNKED, outputs_and_gradients
from tests.support import random_inputs, stock_only

# ruff: noqa: F811  `folder` is a fixture

CPU = torch.device("cpu")
EVERYTHING = [BlockPlan("attention", offload=True, stream=True)] * 4


@pytest.fixture
def gpu(monkeypatch):
    return LazyGpu(monkeypatch)


@pytest.fixture(scope="module")
def expected(folder):
    return outputs_and_gradients(stock_like(ours(folder), folder), stock_only(random_inputs()))


def two_steps(gpu, folder, plans=EVERYTHING):
    with gpu:
        model = ours(folder, plans, mlp=CHUNKED)
        outputs_and_gradients(model, random_inputs(seed=1))  # leaves other values in the pool's buffers
        model.zero_grad()
        with torch.no_grad():
            model(**random_inputs(seed=2))
        return outputs_and_gradients(model, random_inputs())


@pytest.mark.parametrize(
    ("plans", "limit", "pinnable", "warning"),
    [
        (EVERYTHING, math.inf, math.inf, None),
        (MIXED, math.inf, math.inf, None),
        ([BlockPlan("all", stream=True)] * 4, math.inf, math.inf, None),
        (EVERYTHING, 2**21, math.inf, "at its limit"),
        (EVERYTHING, math.inf, 2**21, "(CUDA error: out of memory)"),
        (MIXED, 0, math.inf, "turned off"),
    ],
    ids=["everything", "mixed", "all kept", "limited", "pinning fails", "turned off"],
)
def test_gradients_equal_stock_however_late_the_copies(gpu, folder, expected, caplog, plans, limit, pinnable, warning):
    gpu.pinnable = pinnable
    with pinned_pool(limit) as pool:
        torch.testing.assert_close(two_steps(gpu, folder, plans), expected, rtol=1e-3, atol=2e-5)
    assert gpu.side.finished > 50
    assert pool.pinned == gpu.pinned_bytes <= min(limit, pinnable)
    assert bool(pool.pinned) == bool(limit)
    warnings = [record.message for record in caplog.records if record.name == pinning.__name__]
    assert [warning in message for message in warnings] == ([True] if warning else [])


def test_held_blocks_give_the_same_gradients_and_leave_when_they_are_let_go(gpu, folder, expected):
    def on_device():
        return [index for index, block in enumerate(model.transformer_blocks) if not block.attn.to_q.weight.is_meta]

    with gpu:
        model = ours(folder, EVERYTHING, mlp=CHUNKED)
        model.streamer.hold({1, 3})
        with torch.no_grad():
            model(**random_inputs(seed=2))
        found, held = outputs_and_gradients(model, random_inputs()), on_device()
        model.streamer.hold(())
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)
    assert (held, on_device()) == ([0, 1, 3], [0])


def train(gpu, folder):
    return torch.cat([tensor.flatten() for tensor in two_steps(gpu, folder, MIXED).values()])


def drop_the_original(gpu, _):
    with gpu:
        kept = HostTensor(torch.ones(100), CPU)
        kept.settle()
        gpu.side.run_until(gpu.side.record_event())
        return kept.take()


def drop_a_prefetch(gpu, _):
    """As a failed step's graph goes: the garbage collector finds it in the middle of another tensor's copy."""
    with gpu:
        kept = HostTensor(torch.ones(100), CPU)
        kept.prefetch()
        with torch.cuda.stream(gpu.side):
            del kept
        gpu.side.run_until(gpu.side.record_event())
        return torch.eye(2) @ torch.eye(2)


def reuse_a_piece_from_the_host(gpu, _):
    with gpu:
        earlier = HostTensor(torch.full((100,), torch.nan), CPU)
        earlier._done = None  # on a GPU the compute stream's wait does not hold the host back; here it would
        del earlier
        return HostTensor(gpu.on_host(torch.ones(100)), CPU).take()


@pytest.mark.parametrize(
    ("scenario", "stream", "wait"),
    [
        (train, ComputeStream, "wait_event"),
        (train, SideStream, "wait_stream"),
        (drop_the_original, ComputeStream, "wait_event"),
        (drop_a_prefetch, ComputeStream, "wait_event"),
        (reuse_a_piece_from_the_host, SideStream, "synchronize"),
    ],
)
def test_each_wait_is_needed(gpu, folder, monkeypatch, scenario, stream, wait):
    with pinned_pool(math.inf):
        assert scenario(gpu, folder).isfinite().all()
    monkeypatch.setattr(stream, wait, lambda *_: None)
    with pinned_pool(math.inf):
        assert not scenario(gpu, folder).isfinite().all()


def test_further_samples_pin_nothing_more(gpu, folder):
    with pinned_pool(math.inf) as pool, gpu:
        model, pinned = ours(folder, EVERYTHING), []
        for _ in range(2):
            outputs_and_gradients(model, random_inputs())
            pinned.append(pool.pinned)
    assert pinned[0] == pinned[1] > 0


def test_without_a_pool_failed_pinning_falls_back(gpu, monkeypatch):
    monkeypatch.setattr(pinning, "_pools", [pinning.PinnedPool(math.inf, reuses=False)])
    gpu.pinnable, tensor = 2**20, torch.randn(3 * 2**18 + 5)
    with gpu:
        assert torch.equal(HostTensor(tensor, CPU).take(), tensor)


def test_the_end_of_a_run_unpins_everything(gpu, folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", gpu.side.synchronize)
    left = []
    monkeypatch.setattr(stock, "empty_host_cache", lambda: left.append(sum(b() is not None for b in buffers)))
    with pinned_pool(math.inf), gpu:
        model = ours(folder, EVERYTHING)
        outputs_and_gradients(model, random_inputs())
        model.streamer.release()
        buffers = [weakref.ref(buffer.untyped_storage()) for buffer in gpu.pinned.values()]
        gpu.pinned.clear()
        gpu.host.clear()
    assert buffers
    assert left == [0]
    with pytest.raises(RuntimeError, match="released"):
        model(**random_inputs())


def test_loading_holds_one_streamed_weight_at_a_time(folder, capsys):
    source, read, most = open_source(folder), [], []
    stored = source.weight

    def weight(name):
        most.append(sum(storage() is not None for storage in read))
        tensor = stored(name).clone()
        read.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    source.weight = weight
    model = empty_transformer(CONFIG, torch.float32)
    model.block_plans = EVERYTHING
    load_weights(model, source, CPU)
    assert set(most) == {0}
    assert "Loading the transformer: 100%" in capsys.readouterr().err
