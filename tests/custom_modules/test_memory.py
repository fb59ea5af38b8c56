"""Every way to hold less gives the stock model's gradients, and really holds or computes less."""

import itertools
import weakref
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from h3core import CheckpointError, ConfigError
from h3core.custom_modules import AttentionProcessor, AttnConfig, FrameAttention
from h3core.custom_modules.loading import Storage, empty_transformer, load_weights
from h3core.custom_modules.lora.adapters import PROJECTIONS, LoraConfig, add_lora, lora_targets, lora_weights
from h3core.custom_modules.lora.layer import InPlaceLora
from h3core.custom_modules.memory import recompute
from h3core.custom_modules.memory.folding import TimeBasis
from h3core.custom_modules.memory.host import HostTensor, piece_sizes
from h3core.custom_modules.memory.pointwise import feed_forward
from h3core.custom_modules.memory.quantization import QuantizedLinear, dequantize
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.engine.planning.costs.meter import Meter
from h3core.weights.codes import Coding
from h3core.weights.source import open_source
from tests.custom_modules.test_transformer import CHUNKED, outputs_and_gradients, twins
from tests.support import TRANSFORMER, random_inputs, stock_only

CONFIG = TRANSFORMER | {"num_layers": 4}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MIXED = [
    BlockPlan("attention", True, True),
    BlockPlan("inputs", True),
    BlockPlan("inputs", False, True),
    BlockPlan("all"),
]
PLANS = {
    "inputs": [BlockPlan("inputs")] * 4,
    "attention": [BlockPlan("attention")] * 4,
    "offloaded": [BlockPlan("attention", offload=True)] * 4,
    "streamed": [BlockPlan("inputs", stream=True)] * 4,
    "mixed": MIXED,
    "streamed and kept": [BlockPlan("all", stream=True)] * 4,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    MiniMaxH3Transformer3DModel(**CONFIG).save_pretrained(path := tmp_path_factory.mktemp("transformer"))
    return path


def ours(folder, plans=None, device="cpu", mlp="plain", lora=True, **storage):
    model = empty_transformer(CONFIG, torch.float32)
    model.block_plans = plans
    load_weights(model, open_source(folder), torch.device(device), Storage(**storage))
    if lora:
        config = LoraConfig(rank=3, alpha=5)
        add_lora(model, "default", config, lora_targets(model, config), seed=0)
        for index, weight in enumerate(lora_weights(model, "default").values()):
            weight.data.copy_(0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(index)))
    model.set_attn_config(AttnConfig(mlp=mlp))
    return model


def stock_like(model, folder):
    """The stock model with the same LoRA, and with the dequantised weights where ours is quantised."""
    stock = MiniMaxH3Transformer3DModel.from_pretrained(folder).to(model.device)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            target = stock.get_submodule(name.removesuffix(".base_layer")).weight
            fresh = QuantizedLinear(stock.get_submodule(name.removesuffix(".base_layer")), Coding(layer.scheme))
            target.data = dequantize(fresh.weight, fresh.scales, layer.scheme, target.shape, torch.float32)
    pattern = rf"transformer_blocks\..*({'|'.join(PROJECTIONS)})"
    stock.add_adapter(peft.LoraConfig(r=3, lora_alpha=5, target_modules=pattern))
    stock.load_state_dict({name: weight for name, weight in model.named_parameters() if "lora_" in name}, strict=False)
    return stock


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mlp", ["plain", CHUNKED], ids=["plain", "chunked"])
@pytest.mark.parametrize(
    ("plans", "quantize"),
    [*((name, None) for name in PLANS), *itertools.product(["attention", "mixed"], ["int8", "fp8", "nf4"])],
)
def test_lora_gradients_equal_stock(folder, plans, quantize, mlp, device):
    model, inputs = ours(folder, PLANS[plans], device, mlp, quantize=quantize), random_inputs(device=device)
    expected = outputs_and_gradients(stock_like(model, folder), stock_only(inputs))
    for _ in range(2):  # the second pass starts with whatever the first left on the device
        model.zero_grad()
        torch.testing.assert_close(outputs_and_gradients(model, inputs), expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("trained", [".", ".ff.", ".to_q."])  # all, or with frozen gates
@pytest.mark.parametrize("mlp", ["plain", CHUNKED], ids=["plain", "chunked"])
@pytest.mark.parametrize(
    "plan", [BlockPlan("inputs"), BlockPlan("attention"), BlockPlan("attention", offload=True)], ids=str
)
def test_fine_tuning_gradients_equal_stock(plan, mlp, trained):
    stock, model = twins()
    for name, weight in (*stock.named_parameters(), *model.named_parameters()):
        weight.requires_grad_(trained in name)
    model.block_plans = [plan] * 2
    model.set_attn_config(AttnConfig(mlp=mlp))
    inputs = random_inputs(dtype=torch.float64)
    torch.testing.assert_close(outputs_and_gradients(model, inputs), outputs_and_gradients(stock, stock_only(inputs)))


def test_two_forward_passes_share_one_backward(folder):
    def gradients(model):
        sum(model(**random_inputs(seed=seed, text_rows=4 + seed)).sample.sin().sum() for seed in (0, 1)).backward()
        return [weight.grad for weight in lora_weights(model, "default").values()]

    torch.testing.assert_close(
        gradients(ours(folder, MIXED, mlp=CHUNKED)), gradients(ours(folder)), rtol=1e-3, atol=2e-5
    )


def flops(model, **inputs):
    with Meter() as meter:
        outputs_and_gradients(model, random_inputs(**inputs))
    return meter.flops


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("mlp", ["plain", CHUNKED], ids=["plain", "chunked"])
def test_what_is_recomputed(folder, mlp, quantize):
    rows, hidden, inner, ffn = 37, 128, 3 * 48, 176
    products = 2 * rows * (4 * hidden * inner + 2 * hidden * ffn)  # without the MLP's down projection
    adapters = 2 * rows * 3 * (4 * (hidden + inner) + 2 * hidden + 3 * ffn)
    adaln = 2 * 2 * 44 * 18 * hidden
    nothing = flops(ours(folder, quantize=quantize))
    inputs, attention = (
        flops(ours(folder, PLANS[keep], mlp=mlp, quantize=quantize)) for keep in ("inputs", "attention")
    )
    assert attention - nothing == 4 * (products + adapters + adaln)
    assert inputs - attention == 4 * 4 * rows**2 * inner


@pytest.mark.parametrize("case", ["two adapters", "none active", "disabled", "merged", "autocast", "float64 adapter"])
def test_the_in_place_lora_equals_pefts(folder, case):
    def result(forward):
        layer = ours(folder).transformer_blocks[0].attn.to_q
        layer.update_layer("second", 2, 7, peft.LoraConfig(init_lora_weights=False))
        for weight in (layer.lora_A.second.weight, layer.lora_B.second.weight):
            torch.nn.init.normal_(weight, std=0.1, generator=torch.Generator().manual_seed(0))
        layer.set_adapter([] if case == "none active" else ["default", "second"])
        if case == "disabled":
            layer.enable_adapters(False)
        if case == "merged":
            layer.merge()
        if case == "float64 adapter":
            layer.lora_A.double(), layer.lora_B.double()
        rows = torch.randn(2, 9, 128, generator=torch.Generator().manual_seed(1)).requires_grad_()
        with torch.autocast("cpu", enabled=case == "autocast"):
            output = forward(layer, rows[:, 2:7])
        output.float().square().sum().backward()
        return [output, rows.grad, *(weight.grad for weight in layer.parameters() if weight.grad is not None)]

    for found, expected in zip(result(InPlaceLora.forward), result(peft.tuners.lora.Linear.forward), strict=True):
        assert found.dtype == expected.dtype
        assert (found - expected).norm() < (2**-6 if case == "autocast" else 1e-5) * expected.norm()


@torch.no_grad()
def test_a_lora_layer_makes_one_tensor_of_its_outputs_size(folder):
    layer, rows = ours(folder).transformer_blocks[0].ff.net[0].proj, torch.randn(1, 50, 128)
    with Meter() as meter:
        output = layer(rows)
    assert meter.peak == output.nbytes + 50 * 3 * 4  # and the rows at the adapter's rank


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_lean_mlp_equals_stocks_and_keeps_one_activation_less(folder, dtype, device):
    ff = ours(folder, device=device).transformer_blocks[0].ff.to(dtype)
    rows = torch.randn(2, 9, 128, dtype=dtype, device=device, requires_grad=True)

    def run(forward):
        with Meter() as meter:
            output = forward(ff, rows)
        trained = [rows, *(weight for weight in ff.parameters() if weight.requires_grad)]
        return meter.live, [output, *torch.autograd.grad(output.sin().sum(), trained)]

    (kept, found), (stock_kept, expected) = run(feed_forward), run(torch.nn.Module.__call__)
    torch.testing.assert_close(found, expected)
    assert stock_kept - kept == 2 * 9 * 176 * dtype.itemsize


@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_hook"])
@pytest.mark.parametrize("path", ["", "net.0", "net.0.activation", "net.0.proj"])
def test_the_lean_mlp_passes_over_no_hook(folder, path, register):
    ff, hook = ours(folder).transformer_blocks[0].ff, mock.Mock(return_value=None)
    getattr(ff.get_submodule(path), register)(hook)
    feed_forward(ff, torch.randn(1, 9, 128, requires_grad=True)).sum().backward()
    assert hook.call_count == 1


def test_offloading_frees_what_the_blocks_keep(folder):
    def held(plans):
        model, inputs = ours(folder, plans, mlp=CHUNKED), random_inputs(frames=40)
        with Meter(ignore=lambda tensor: tensor.dtype == torch.uint8) as meter:  # the host's copies are bytes
            output = model(**inputs).sample
            assert output.requires_grad
            return meter.live

    rows = 5 + 14 + 240
    assert held(PLANS["attention"]) - held(PLANS["offloaded"]) >= 3 * rows * (128 + 3 * 48) * 4


def test_streaming_holds_one_block_and_fetches_the_next(folder):
    model, seen = ours(folder, PLANS["streamed"]), []

    def note(*_):
        present = [block.index for block in model.transformer_blocks if not block.attn.to_q.weight.is_meta]
        seen.append(
            (present, [i for i, weights in model.streamer.blocks.items() if weights[0].on_host._fetched is not None])
        )

    for block in model.transformer_blocks:
        block.adaln_proj.register_forward_pre_hook(note)
    outputs_and_gradients(model, random_inputs())
    assert seen == [([0], [1]), ([1], [2]), ([2], [3]), ([3], []), ([3], [2]), ([2], [1]), ([1], [0]), ([0], [])]


@given(st.integers(1, 2**33))
def test_pinned_pieces_waste_under_a_mebibyte(total):
    assert sum(piece_sizes(total)) == total
    assert sum(2 ** (size - 1).bit_length() for size in piece_sizes(total)) - total < 2**20


@given(st.lists(st.integers(1, 2**30), min_size=1))
def test_tensors_of_any_sizes_share_their_pinned_pieces(totals):
    pool = Counter()
    for total in totals:
        pool |= Counter(size for size in piece_sizes(total) if size >= 2**20)
    assert sum(pool.elements()) < max(totals) + 2**24


@pytest.mark.parametrize("device", DEVICES)
def test_a_host_tensor_comes_back_with_its_strides(device):
    tensor = torch.randn(3, 700, 401, device=device).bfloat16().transpose(0, 1)
    back = HostTensor(tensor, tensor.device).take()
    assert (back.stride(), torch.equal(back, tensor)) == (tensor.stride(), True)


def largest_rounding(weight, scheme):
    """Half the gap between the two codes around each weight, which holds for any weights."""
    row = weight.abs().amax(dim=1, keepdim=True)
    if scheme == "int8":  # 127 even steps, after two roundings to float16 in the kernel
        return row * (0.5 / 127 + 2**-10)
    if scheme == "fp8":  # three bits of mantissa, up to 448; below 2**-6 the steps are even
        return torch.maximum(weight.abs(), row / 448 * 2**-6) / 16
    blocks = weight.abs().unflatten(1, (-1, 64)).amax(dim=2)
    return blocks.repeat_interleave(64, dim=1) * 0.304 / 2  # NF4's widest gap, from -1 to -0.696


@pytest.mark.parametrize(("scheme", "bits", "typical"), [("int8", 8, 0.01), ("fp8", 8, 0.03), ("nf4", 4.5, 0.1)])
def test_quantised_layers_are_small_and_close(scheme, bits, typical):
    weight = torch.randn(64, 2048) * torch.logspace(-9, 6, 64)[:, None]  # beyond float16 at both ends
    dense = torch.nn.Linear(2048, 64, bias=False)
    dense.weight.data = weight
    layer, planned = QuantizedLinear(dense, Coding(scheme)), QuantizedLinear(dense.to("meta"), Coding(scheme))
    assert [(p.shape, p.dtype) for p in layer.parameters()] == [(p.shape, p.dtype) for p in planned.parameters()]
    assert 8 * sum(p.nbytes for p in layer.parameters()) / weight.numel() == pytest.approx(bits, abs=0.02)
    error = layer(torch.eye(2048)).T - weight
    assert (error.abs() <= largest_rounding(weight, scheme)).all()
    assert (error.norm(dim=1) / weight.norm(dim=1)).mean() < typical


def test_folded_adaln_is_within_bf16_rounding_at_any_time(folder):
    model, stock = ours(folder, MIXED, fold_adaln=True), MiniMaxH3Transformer3DModel.from_pretrained(folder)
    assert max(block.adaln_proj.linear.in_features for block in model.transformer_blocks) <= 16
    inputs, tables = random_inputs(), {}
    for name, side in (("ours", model), ("stock", stock)):
        side.transformer_blocks[2].adaln_proj.register_forward_hook(
            lambda _, __, out, name=name: tables.update({name: torch.cat(out)})
        )
    for times in torch.rand(20, 2, generator=torch.Generator().manual_seed(0)):
        model(**inputs | {"timestep": times})
        stock(**stock_only(inputs) | {"timestep": times})
        assert (tables["ours"] - tables["stock"]).norm() < (tables["stock"].bfloat16() - tables["stock"]).norm()
    expected = outputs_and_gradients(stock_like(model, folder), stock_only(inputs))
    torch.testing.assert_close(outputs_and_gradients(model, inputs), expected, rtol=1e-2, atol=1e-3)


def test_the_basis_widens_with_the_curve_and_gives_up_loudly():
    torch.manual_seed(0)
    weight, phases = torch.randn(18 * 8, 200), 6 * torch.rand(200)

    def width(fastest):
        basis = TimeBasis(
            lambda times: torch.sin(times[:, None] * torch.linspace(0, fastest, 200) + phases), torch.device("cpu")
        )
        return basis.fold(weight, torch.zeros(18 * 8), torch.float32)[0].linear.in_features

    assert 8 == width(3) < width(30) <= 24
    with pytest.raises(CheckpointError, match="fold_adaln to false"):
        width(600)


class Masked(AttentionProcessor):
    """The oracle: dense attention under a mask. `rule(frame)` gives the frames that it sees, of seven."""

    rule = None

    def attend(self, query, key, value, layout):
        frame = [None] * layout.video_start + [
            f for f in range(layout.latent_frames) for _ in range(layout.rows_per_frame)
        ]
        mask = torch.tensor([[a is None or b is None or b in Masked.rule(a) for b in frame] for a in frame])
        heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, attn_mask=mask).transpose(1, 2)


@pytest.mark.parametrize("keep", ["all", "attention"])
@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({}, lambda f: {0, f - 2, f - 1, f, f + 1, f + 2}),
        ({"frames": ["first", -1], "window": None}, lambda f: {0, f - 1}),
        ({"frames": ["mid", "last", 3], "window": 0}, lambda f: {3, 6, f + 3, f}),
    ],
)
def test_frame_attention_equals_a_masked_one(monkeypatch, options, rule, keep):
    monkeypatch.setattr(Masked, "rule", rule)
    (_, oracle), (_, model), inputs = twins(), twins(), random_inputs(frames=7, dtype=torch.float64)
    oracle.set_attn_config(AttnConfig(attention="tests.custom_modules.test_memory:Masked"))
    model.set_attn_config(AttnConfig(attention={"type": "frames", **options}))
    model.set_keep(keep)
    torch.testing.assert_close(outputs_and_gradients(model, inputs), outputs_and_gradients(oracle, inputs))


@pytest.mark.parametrize("options", [{"window": 10**9}, {"frames": [0] * 1001}], ids=["window", "frames"])
def test_frame_attention_has_limits(options):
    with pytest.raises(ConfigError, match="1000"):
        AttnConfig(attention={"type": "frames", **options})


def test_frame_attention_skips_the_work():
    query, layout = torch.randn(1, 19 + 6 * 30, 2, 8), random_inputs(frames=30)["layout"]
    with Meter() as meter:
        FrameAttention(frames=[], window=0).attend(query, query, query, layout)
    assert meter.flops == 4 * 16 * (19 * 199 + 180 * (19 + 6))


@pytest.mark.parametrize(("mlp", "quantize"), [("plain", None), (CHUNKED, "fp8")])
def test_a_streamed_block_that_keeps_all_lets_its_weights_go(folder, mlp, quantize):
    model = ours(folder, PLANS["streamed and kept"], mlp=mlp, quantize=quantize)
    with weights_seen(model) as storages:
        output = model(**random_inputs()).sample
    assert [storage() is None for storage in storages] == [True, True, True, False]
    assert output.requires_grad


@contextmanager
def weights_seen(model):
    """Weak references to one streamed weight of each block, as it was in the forward pass."""
    storages, enter = [], model.streamer.enter

    def note(index, backward):
        enter(index, backward)
        storages.append(weakref.ref(model.transformer_blocks[index].attn.to_q.weight.untyped_storage()))

    with mock.patch.object(model.streamer, "enter", note):
        yield storages


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "mlp", "storage"),
    [
        (BlockPlan("attention", offload=True, stream=True), {"type": "chunked", "chunk_size": 9}, {}),
        (BlockPlan("inputs"), "plain", {"quantize": "fp8", "fold_adaln": True}),
    ],
)
def test_blocks_compile_to_one_graph_for_any_caption(folder, plan, mlp, storage):
    torch.compiler.reset()
    eager, model = (ours(folder, [plan] * 4, mlp=mlp, **storage) for _ in range(2))
    model.compile_repeated_blocks(backend=(counter := CompileCounterWithBackend("aot_eager")), fullgraph=True)
    for text_rows in (5, 1, 12):
        inputs = random_inputs(text_rows=text_rows)
        torch.testing.assert_close(
            outputs_and_gradients(model, inputs), outputs_and_gradients(eager, inputs), rtol=1e-3, atol=5e-5
        )
    assert counter.frame_count == 1
    if plan.stream:
        inputs["hidden_states"].requires_grad_()
        with weights_seen(model) as storages, mock.patch.object(recompute, "HostTensor", wraps=HostTensor) as moved:
            output = model(**inputs).sample
        assert [storage() is None for storage in storages] == [True, True, True, False]
        sizes = sorted(call.args[0].numel() for call in moved.call_args_list)
        assert sizes == sorted([44 * 128, 44 * 3 * 48, 44 * 3] * 4)  # the rows, attention's output and its sums
        assert output.requires_grad
