"""int8 products against their formulas in float64, and against dequantised products."""

import pytest
import torch

from h3core import ConfigError, stock
from h3core.custom_modules.loading import Storage, empty_transformer, shrink_empty
from h3core.custom_modules.memory import int8
from h3core.custom_modules.memory.quantization import QuantizedLinear, coding_for, set_int8_products
from h3core.engine.planning.costs.fake import simulating
from h3core.engine.planning.costs.meter import Meter
from tests.custom_modules.test_memory import CONFIG, DEVICES, MIXED, folder, ours  # noqa: F401
from tests.custom_modules.test_transformer import CHUNKED, outputs_and_gradients
from tests.support import random_inputs

# ruff: noqa: F811  `folder` is a fixture


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def rounded(rows):
    step = rows.abs().amax(dim=-1, keepdim=True) / 127
    return (rows / step).round() * step


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["forward", "all"])
def test_a_layer_follows_the_formulas_in_any_chunks(monkeypatch, mode, device):
    def as_on_cuda(left, right):
        assert len(left) > 16
        assert right.T.is_contiguous()
        return torch._int_mm(left, right)

    monkeypatch.setattr(int8, "CHUNK_ELEMENTS", 1)  # 32 rows, so that the last chunk has one
    monkeypatch.setattr(stock, "int8_product", as_on_cuda)
    torch.manual_seed(0)
    dense = torch.nn.Linear(512, 24, bias=False, device=device)
    layer = QuantizedLinear(dense, coding_for("int8_convrot"))
    set_int8_products(layer, mode)
    inputs, grad = torch.randn(1, 65, 512, device=device, requires_grad=True), torch.randn(1, 65, 24, device=device)
    output = layer(inputs)
    output.backward(grad)

    rotation, codes, scales = torch.block_diag(*[layer.rotation] * 2).double(), layer.weight.double(), layer.scales.T
    assert error((codes * scales.T) @ rotation, dense.weight) < 0.01
    assert error(output, rounded(inputs.double() @ rotation) @ codes.T * scales) < 5e-4  # rounding itself makes 7e-3
    scaled = grad.double() * scales
    assert error(inputs.grad, (rounded(scaled) if mode == "all" else scaled) @ codes @ rotation) < 5e-4


def test_recomputation_takes_the_same_path_and_the_error_is_small(folder):
    def gradient(mode, plans=None, mlp="plain"):
        model = ours(folder, plans, mlp=mlp, quantize="int8_convrot")
        set_int8_products(model, mode)
        found = outputs_and_gradients(model, random_inputs())
        return torch.cat([grad.flatten() for name, grad in found.items() if "lora" in name])

    dequantised, kept = gradient("none"), gradient("forward")
    assert error(gradient("forward", MIXED), kept) < 1e-5
    assert 1e-3 < error(kept, dequantised) < error(gradient("all", MIXED, CHUNKED), dequantised) < 0.05


def test_an_empty_model_counts_what_a_loaded_one_does(folder):
    def counts(model, meter, device):
        set_int8_products(model, "all")
        with meter as reading:
            outputs_and_gradients(model, random_inputs(device=device))
        return reading.int8_flops, reading.peak

    empty = empty_transformer(CONFIG, torch.float32)
    shrink_empty(empty, Storage(quantize="int8_convrot"))
    flops, peak = counts(ours(folder, lora=False, quantize="int8_convrot"), Meter(), "cpu")
    assert flops == 4 * 2 * 2 * 64 * (4 * 128 * 144 + 3 * 128 * 176)  # 37 rows are padded to 64
    assert counts(empty, simulating(empty), "meta") == (flops, pytest.approx(peak, rel=0.1))


def test_weights_that_are_not_int8_are_refused(folder):
    with pytest.raises(ConfigError, match=r"memory\.int8_products.*int8_convrot"):
        set_int8_products(ours(folder, lora=False, quantize="fp8"), "forward")
