"""Choosing by injected timings, and a real block with kernels that raise or are wrong."""

import json
from dataclasses import replace

import pytest
import torch

from h3core import CheckpointError, stock
from h3core.custom_modules import AttnConfig
from h3core.custom_modules.loading import Storage, empty_transformer, shrink_empty
from h3core.custom_modules.lora.adapters import LoraConfig, add_lora, lora_targets
from h3core.custom_modules.memory.quantization import int8_layers
from h3core.custom_modules.processors import attention
from h3core.custom_modules.tuning import Tuning, TuningJob, bench, choosing, measure_bandwidth, tune
from h3core.custom_modules.tuning.record import Setting, Timing, Trial
from tests.support import TRANSFORMER, random_inputs

CPU = torch.device("cpu")
AUTO = AttnConfig(attention={"backend": "auto"}, mlp="chunked", overrides=[{"blocks": 1, "attention": "dense"}])


@pytest.mark.parametrize(
    ("lengths", "int8_factors", "expected"),
    [
        (10, (0.8, 0.6), Setting("cudnn", "all")),
        (10, (0.8, 0.79), Setting("cudnn", "forward")),
        (1000, (1.5, 2.1), Setting(None, "none")),  # planning outweighs cuDNN's gain, and flash's is within noise
    ],
)
def test_the_shortest_run_is_chosen(lengths, int8_factors, expected):
    def measure(setting):
        seconds = {None: 0.2, "cudnn": 0.1, "flash": 0.198}[setting.backend]
        seconds *= dict(zip(("forward", "all"), int8_factors, strict=True)).get(setting.int8_products, 1)
        return Timing(seconds / 3, seconds, 1.3 if setting.backend == "cudnn" else 0)

    chosen, trials = choosing.choose(measure, Setting(), ["cudnn", "missing", "flash"], True, 5000, lengths)
    assert chosen == expected
    assert [trial.setting.backend for trial in trials if trial.problem] == ["missing"]


@pytest.fixture
def job():
    model, lora = empty_transformer(TRANSFORMER, torch.float32), LoraConfig(rank=2)
    shrink_empty(model, Storage(fold_adaln=True, quantize="int8_convrot"))
    add_lora(model, "default", lora, lora_targets(model, lora), seed=0)
    model.install(AUTO)
    layout = random_inputs(frames=8)["layout"]
    return TuningJob(model=model, attn_config=AUTO, device=CPU, layout=layout, int8_products="auto", passes=100)


def test_kernels_that_raise_or_are_wrong_are_not_used(job, monkeypatch):
    dispatch, product, clock = attention.dispatch_attention_fn, stock.int8_product, [0.0]

    def kernel(query, key, value, backend):
        if backend == "_native_cudnn":
            raise RuntimeError("No available kernel.")
        clock[0] += {None: 4, "_native_flash": 2, "_native_efficient": 1}[backend]
        if backend == "_native_efficient":  # right on the tiny model, and wrong at the real length
            key, value = key[:, :64], value[:, :64]
        return dispatch(query, key, value)

    monkeypatch.setattr(attention, "dispatch_attention_fn", kernel)
    monkeypatch.setattr(choosing, "KERNELS", ("_native_cudnn", "_native_flash", "_native_efficient", "_native_npu"))
    monkeypatch.setattr(stock, "int8_product", lambda left, right: product(left, right).clamp(-(2**15), 2**15))
    monkeypatch.setattr(bench, "now", lambda _: clock[0])
    monkeypatch.setattr(bench, "CHECKED_ROWS", 8)
    state = torch.get_rng_state()
    record = tune(job, seconds=0)

    assert torch.equal(state, torch.get_rng_state())
    assert (record.chosen, record.timing, record.block_index) == (Setting("_native_flash"), Timing(2, 4, 0), 0)
    _, raised, _, wrong, *wrong_int8 = str(record).splitlines()[1:]
    assert "No available kernel" in raised
    assert "differ from the default kernel's" in wrong
    assert ["differ from the dequantised products'" in line for line in wrong_int8] == [True, True]
    assert Tuning.from_dict(json.loads(json.dumps(record.to_dict()))) == record


def test_a_kernel_that_plans_each_length_is_charged_for_it(job, monkeypatch):
    dispatch, clock, planned = attention.dispatch_attention_fn, [0.0], set()

    def kernel(query, key, value, backend):
        clock[0] += 1 if query.shape in planned else 14
        planned.add(query.shape)
        return dispatch(query, key, value)

    monkeypatch.setattr(attention, "dispatch_attention_fn", kernel)
    monkeypatch.setattr(choosing, "KERNELS", ())
    monkeypatch.setattr(bench, "now", lambda _: clock[0])
    monkeypatch.setattr(bench, "CHECKED_ROWS", 8)
    assert [trial.timing for trial in tune(job, seconds=0).trials] == [Timing(1, 2, 13)] * 3


def test_a_record_applies_to_a_model_and_has_its_jobs_key(job):
    setting = Setting("_native_flash", "forward")
    trials = (Trial(setting, Timing(1, 3)),)
    record = Tuning(key=job.key, device="CPU", block_index=0, rows=67, keep="all", trials=trials, chosen=setting)
    record.apply(job.model)
    backends = [found.processor.backend for found in job.model.installed_processors(AUTO)[::2]]
    assert backends == ["_native_flash", None]
    assert {layer.method.int8_products for layer in int8_layers(job.model).values()} == {"forward"}

    others = [replace(job, layout=random_inputs()["layout"]), replace(job, lengths=100), replace(job, keep="inputs")]
    assert len({job.key, record.key, replace(job, passes=101).key, *(other.key for other in others)}) == 4
    for damage in ({"format_version": 2}, {"trials": []}, {"chosen": None}):
        with pytest.raises(CheckpointError, match="measure again"):
            Tuning.from_dict(record.to_dict() | damage)


def test_bandwidth_is_bytes_over_seconds(monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr("h3core.custom_modules.tuning.bandwidth.now", lambda _: next(ticks) / 4)
    assert measure_bandwidth(CPU, size=1000) == 4000
