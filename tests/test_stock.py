"""Each private name that `h3core.stock` uses still means what it did."""

import peft
import pytest
import torch

from h3core import stock
from h3core.engine.planning.costs.fake import with_fused_attention
from h3core.engine.planning.costs.meter import Meter


def test_rotary_turns_the_leading_channels():
    quarter_turn = (torch.zeros(1, 2), torch.ones(1, 2))
    assert stock.apply_rotary(torch.tensor([[[[1.0, 2.0, 3.0]]]]), quarter_turn).flatten().tolist() == [-2, 1, 3]


def test_a_modules_parts_are_those_that_torch_lists():
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ModuleDict({"inner": torch.nn.Linear(1, 1), "none": None}))
    assert stock.parts_of(model) == list(model.modules())


def test_float32_modules():
    assert all(map(stock.stays_float32, ["proj_in.weight", "audio_proj_out", "time_embedder.linear_1.bias", "rope"]))
    assert not any(map(stock.stays_float32, ["context_embedder.weight", "transformer_blocks.0.ff.net.0.proj.weight"]))


def test_backends_are_checked():
    stock.prepare_attention_backend("native")
    with pytest.raises(RuntimeError, match="NPU"):
        stock.prepare_attention_backend("_native_npu")


def test_the_fused_kernel_can_be_lent_to_meta_tensors_and_taken_back():
    def flops():
        with Meter() as meter:
            torch.nn.functional.scaled_dot_product_attention(*[torch.empty(1, 2, 100, 8, device="meta")] * 3)
        return meter.flops, meter.peak >= 4 * 2 * 100 * 100

    with with_fused_attention():
        assert flops() == (4 * 2 * 100 * 100 * 8, False)
    assert flops() == (4 * 2 * 100 * 100 * 8, True)


def test_allocator_settings_reach_torchs_parser():
    with pytest.raises((RuntimeError, ValueError), match="True"):
        stock.set_allocator_settings("expandable_segments:perhaps")
    stock.set_allocator_settings("expandable_segments:False")


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_the_host_cache_has_its_name():
    assert callable(torch._C._host_emptyCache)


def test_adapter_switch():
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    layer, x = peft.inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(3, 3)), "a")[0], torch.ones(3)
    stock.set_active_adapters(layer, [])
    assert torch.equal(layer(x), layer.base_layer(x))
    layer.enable_adapters(False)
    stock.set_active_adapters(layer, ["a"])
    assert stock.active_adapters(layer) == ("a",)
    assert not torch.equal(layer(x), layer.base_layer(x))


def test_hooks_are_seen():
    layer = torch.nn.Linear(1, 1)
    with layer.register_forward_pre_hook(print):
        assert (stock.has_hooks(layer), stock.output_is_watched(layer)) == (True, False)
    for register in (layer.register_forward_hook, torch.nn.modules.module.register_module_forward_hook):
        with register(print):
            assert stock.output_is_watched(layer)
    assert not stock.has_hooks(layer)
    assert not stock.has_users_hooks(layer)
    with layer.register_forward_hook(print):
        assert stock.has_users_hooks(layer)


def test_hooks_of_the_backward_pass_are_seen():
    layer, shared = torch.nn.Linear(1, 1), torch.nn.modules.module
    own = (layer.register_forward_pre_hook, layer.register_full_backward_hook, layer.register_full_backward_pre_hook)
    for register in (*own, shared.register_module_full_backward_hook, shared.register_module_full_backward_pre_hook):
        with register(print):
            assert stock.has_any_hooks(layer)
    assert not stock.has_any_hooks(layer)


def test_changes_in_place_are_counted():
    tensor = torch.zeros(2)
    tensor[:1].add_(1)
    assert stock.changes_in_place(tensor) == 1
