"""What the launcher's settings mean for a run."""

from types import SimpleNamespace

import pytest
import torch

from h3core import ConfigError, TrainingError, load_config, train
from h3core.custom_modules.parallel.collectives import noticing_death
from h3core.engine import launch
from h3core.engine.launch import start_accelerator

FSDP = {"ACCELERATE_USE_FSDP": "true", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}


@pytest.fixture
def launched(monkeypatch):
    return lambda variables: [monkeypatch.setenv(name, value) for name, value in variables.items()]


@pytest.mark.parametrize(("strategy", "shard"), [("FULL_SHARD", 16), ("HYBRID_SHARD", 8), ("NO_SHARD", 1)])
def test_fsdp_accumulation_and_precision_apply_where_the_config_is_silent(make_config, launched, strategy, shard):
    launched(FSDP | {"FSDP_SHARDING_STRATEGY": strategy, "FSDP_RESHARD_AFTER_FORWARD": "true"})
    launched({"ACCELERATE_MIXED_PRECISION": "bf16", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"})
    for source in (values := make_config(mixed_precision="auto"), load_config(values)):
        config = launch.load_launched_config(source)
        assert (config.parallel.shard, config.gradient_accumulation_steps, config.mixed_precision) == (shard, 4, "bf16")


def test_the_launchers_default_precision_does_not_turn_bf16_off(make_config, launched):
    launched({"ACCELERATE_MIXED_PRECISION": "no", "ACCELERATE_DYNAMO_BACKEND": "NO"})
    assert launch.load_launched_config(make_config(mixed_precision="auto")).mixed_precision == "auto"


@pytest.mark.parametrize(
    ("variables", "overrides", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, [], "DeepSpeed"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, [], "mixed_precision is fp16"),
        ({"ACCELERATE_MIXED_PRECISION": "bf16"}, [], "mixed_precision: is 'no', but the launcher"),
        ({"PARALLELISM_CONFIG_TP_SIZE": "2"}, [], "tensor parallelism"),
        (FSDP, ["parallel.shard=1"], r"parallel\.shard: is 1, but the launcher's FSDP makes it 16"),
        (FSDP | {"FSDP_OFFLOAD_PARAMS": "true"}, [], "fsdp_offload_params"),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, ["gradient_accumulation_steps=1"], "makes it 4"),
    ],
)
def test_what_conflicts_or_cannot_be_honoured_is_refused(make_config, launched, variables, overrides, message):
    launched(variables)
    with pytest.raises(ConfigError, match=message):
        train(make_config(), overrides)


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_a_gpu_run_takes_a_backend_that_its_system_has(monkeypatch, has_nccl, backend):
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: has_nccl)
    assert launch.backend_for(on_cpu=False) == backend


@pytest.mark.parametrize(
    ("error", "is_death"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4711"), True),
        (torch.distributed.DistBackendError("NCCL error: remote process exited or there was a network error"), True),
        (torch.AcceleratorError("CUDA error: the launch timed out and was terminated"), False),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), False),
        (torch.distributed.DistBackendError("NCCL error: unhandled cuda error"), False),
        (RuntimeError("Tensors must be contiguous"), False),
    ],
)
def test_only_a_lost_connection_is_reported_as_another_processs_death(error, is_death):
    with pytest.raises((TrainingError, RuntimeError)) as caught, noticing_death():
        raise error
    assert "has died" in str(caught.value) if is_death else caught.value is error


def test_the_process_group_serves_a_second_run_and_is_destroyed_at_the_end(make_config, shared_cache, monkeypatch):
    at_exit = []
    monkeypatch.setattr(
        launch, "atexit", SimpleNamespace(register=at_exit.append, unregister=lambda _: at_exit.clear())
    )
    start_accelerator()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for steps in (1, 2):
            train(make_config(max_train_steps=steps))
        assert (torch.distributed.is_initialized(), len(at_exit)) == (True, 1)
        at_exit[0]()
        assert not torch.distributed.is_initialized()
    finally:
        launch.leave_group()
