"""What the launcher's settings mean for a run."""

import pytest

from h3core import ConfigError, load_config, train
from h3core.engine import launch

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
