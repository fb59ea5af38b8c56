"""Our transformer against the stock one."""

import json

import peft
import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from h3core import ConfigError, ProcessorError
from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer, PackedLayout, check_processors
from h3core.custom_modules.loading import empty_transformer, load_weights
from h3core.custom_modules.lora.adapters import PROJECTIONS, LoraConfig, add_lora, lora_targets, lora_weights
from h3core.weights.source import open_source
from tests.support import SHARED, TRANSFORMER, needs_shared, random_inputs, stock_only

CHUNKED = {"type": "chunked", "chunk_size": 8}
EXACT = {
    "default": {},
    "chunked": {"mlp": CHUNKED},
    "one chunk": {"mlp": "chunked"},
    "math backend": {"attention": {"backend": "_native_math"}},
    "override": {"mlp": CHUNKED, "overrides": [{"blocks": [1, 1], "mlp": "plain", "attention": {"backend": "native"}}]},
}
INPUTS = ("hidden_states", "audio_hidden_states", "encoder_hidden_states")


def twins(lora=False, dtype=torch.float64):
    torch.manual_seed(0)
    stock, ours = MiniMaxH3Transformer3DModel(**TRANSFORMER), ConfigurableH3Transformer(**TRANSFORMER)
    for model in (stock, ours):
        if lora:
            model.add_adapter(peft.LoraConfig(r=3, lora_alpha=5, target_modules=PROJECTIONS, init_lora_weights=False))
        torch.nn.Module.to(model, dtype)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def outputs_and_gradients(model, inputs):
    leaves = {name: inputs[name].clone().requires_grad_() for name in INPUTS}
    video, audio = model(**inputs | leaves, return_dict=False)
    (video.sin().sum() + audio.cos().sum()).backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {"video": video, "audio": audio} | {name: tensor.grad for name, tensor in (leaves | trained).items()}


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("config", EXACT.values(), ids=EXACT)
def test_equals_stock_in_outputs_and_gradients(config, checkpointing, lora):
    stock, ours = twins(lora)
    inputs = random_inputs(dtype=torch.float64)
    if checkpointing:
        ours.enable_gradient_checkpointing()
    with ours.activate(AttnConfig(**config)):
        actual = outputs_and_gradients(ours, inputs)
    torch.testing.assert_close(actual, outputs_and_gradients(stock, stock_only(inputs)), rtol=1e-9, atol=1e-11)


def test_takes_a_batch_and_derives_the_layout():
    stock, ours = twins()
    inputs = stock_only(random_inputs(dtype=torch.float64))
    inputs |= {name: torch.cat([inputs[name], inputs[name].flip(1)]) for name in INPUTS}
    ours.set_attn_config(AttnConfig(mlp=CHUNKED))
    torch.testing.assert_close(outputs_and_gradients(ours, inputs), outputs_and_gradients(stock, inputs))


def test_layout_is_plain_integers():
    runs = ((1, 1, 0), (2, 0, 0), (2, 1, 0), (14, 2, 1), (18, 0, 0))
    layout = random_inputs()["layout"]
    assert layout == PackedLayout(runs, latent_frames=3, rows_per_frame=6)
    assert (layout.num_rows, layout.video_start) == (37, 19)


@needs_shared
def test_reproduces_another_implementation():
    folder = SHARED / "native-format"
    model = ConfigurableH3Transformer.from_pretrained(folder / "diffusers")
    model.set_attn_config(AttnConfig(mlp=CHUNKED))
    output, expected = model(**load_file(folder / "inputs.safetensors")), load_file(folder / "expected.safetensors")
    torch.testing.assert_close(output.sample, expected["model_stacked.video"], atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(output.audio_sample, expected["model_stacked.audio"], atol=1e-5, rtol=1e-5)


def test_saves_as_the_stock_class(tmp_path):
    _, ours = twins(dtype=torch.float32)
    ours.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["_class_name"] == "MiniMaxH3Transformer3DModel"
    torch.testing.assert_close(MiniMaxH3Transformer3DModel.from_pretrained(tmp_path).state_dict(), ours.state_dict())


class Widest(TorchDispatchMode):
    """The most rows of any tensor as wide as the SwiGLU activation, and how many rows went through its SiLU."""

    rows = activated = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        widths = (TRANSFORMER["ffn_dim"], 2 * TRANSFORMER["ffn_dim"])
        if torch.is_tensor(result) and result.ndim == 3 and result.shape[-1] in widths:
            self.rows = max(self.rows, result.shape[1])
            self.activated += result.shape[1] if func is torch.ops.aten.silu.default else 0
        return result


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(("mlp", "widest"), [("plain", 37), (CHUNKED, 8)])
def test_mlp_runs_twice_under_checkpointing_and_chunked_never_whole(mlp, widest, lora):
    _, model = twins(lora)
    model.enable_gradient_checkpointing()
    model.token_refiner.refiner_blocks = torch.nn.ModuleList()
    with model.activate(AttnConfig(mlp=mlp)), Widest() as seen:
        outputs_and_gradients(model, random_inputs(dtype=torch.float64))
    assert (seen.activated, seen.rows) == (2 * 2 * 37, widest)  # in two blocks


def test_chunked_recomputation_repeats_dropout():
    _, model = twins()
    model.transformer_blocks[0].ff.net[1].p = 0.5
    model.set_attn_config(AttnConfig(mlp=CHUNKED))
    model.enable_gradient_checkpointing()
    inputs = random_inputs(dtype=torch.float64)

    def loss(text):
        torch.manual_seed(3)
        return model(**inputs | {"encoder_hidden_states": text}).sample.sum()

    assert torch.autograd.gradcheck(loss, inputs["encoder_hidden_states"].requires_grad_(), fast_mode=True)


def test_overrides_reach_only_their_blocks():
    _, model = twins()
    config = AttnConfig(overrides=[{"blocks": 1, "attention": "tests.extensions:GatedAttention"}])
    model.install(config)
    assert [name.split(".")[1] for name in model.state_dict() if name.endswith(".gate")] == ["1"]
    with pytest.raises(ConfigError, match=r"overrides\.0\.blocks.*last block, which is 1"):
        model.install(AttnConfig(overrides=[{"blocks": [0, 2], "mlp": "chunked"}]))


def loaded(checkpoint, dtype):
    model = empty_transformer(TRANSFORMER, dtype)
    load_weights(model, open_source(checkpoint / "transformer"), torch.device("cpu"))
    return model


def test_bf16_loads_as_stock_does_and_float32_modules_resist_autocast(checkpoint):
    model = loaded(checkpoint, torch.bfloat16)
    stock = MiniMaxH3Transformer3DModel.from_pretrained(checkpoint / "transformer", dtype=torch.bfloat16)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    dtypes = {}
    for name in ("proj_in", "audio_proj_in", "time_embedder", "proj_out", "audio_proj_out", "context_embedder"):
        getattr(model, name).register_forward_hook(lambda _, __, out, name=name: dtypes.update({name: out.dtype}))
    with torch.autocast("cpu", torch.bfloat16):
        output = model(**random_inputs()).sample
    assert dtypes.pop("context_embedder") == torch.bfloat16
    assert set(dtypes.values()) == {torch.float32}
    torch.testing.assert_close(output, stock(**stock_only(random_inputs())).sample, atol=0.03, rtol=0.03)


def with_adapters(checkpoint, dtype=torch.float32, names=("a", "b"), seed=0, **options):
    model, config = loaded(checkpoint, dtype), LoraConfig(rank=2, **options)
    targets = lora_targets(model, config)
    for name in names:
        add_lora(model, name, config, targets, seed)
    return model


def test_lora_starts_from_the_seed_alone(checkpoint):
    def start(**options):
        return {
            name: weight.float() for name, weight in lora_weights(with_adapters(checkpoint, **options), "a").items()
        }

    first = start()
    torch.testing.assert_close(start(dtype=torch.bfloat16, names=("b", "a")), first, rtol=0, atol=0)
    assert not torch.equal(next(iter(start(seed=1).values())), next(iter(first.values())))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {f"transformer_blocks.{i}.{'' if 'ff' in p else 'attn.'}{p}" for i in (0, 1) for p in PROJECTIONS}),
        ({"target_modules": [".to_q"], "blocks": (1, 1)}, {"transformer_blocks.1.attn.to_q"}),
        (
            {"target_modules": ["token_refiner.*.to_v", "proj_in"]},
            {"token_refiner.refiner_blocks.0.attn.to_v", "proj_in"},
        ),
    ],
)
def test_lora_targets(checkpoint, options, expected):
    assert {name.split(".lora_")[0] for name in lora_weights(with_adapters(checkpoint, **options), "a")} == expected


def test_switching_adapters_keeps_them_trainable_and_the_idle_one_without_gradient(checkpoint):
    model = with_adapters(checkpoint)
    model.disable_adapters()
    for name in "ab":
        for weight in lora_weights(model, name).values():
            weight.requires_grad_()
    with model.activate(AttnConfig(adapters=["a"], mlp=CHUNKED)):
        model(**random_inputs()).sample.sum().backward()
    assert all(weight.grad is not None for weight in lora_weights(model, "a").values())
    assert all(weight.grad is None and weight.requires_grad for weight in lora_weights(model, "b").values())


@pytest.mark.parametrize(
    ("processor", "fault"),
    [
        ("DropsTheTail", "video output"),
        ("DetachesInput", "gradient of the input"),
        ("DetachesWeight", "ff.net.2.weight"),
    ],
)
def test_a_false_claim_of_exactness_is_caught(processor, fault):
    with pytest.raises(ProcessorError, match=fault):
        check_processors(AttnConfig(overrides=[{"blocks": 0, "mlp": f"tests.extensions:{processor}"}]))


def test_an_attention_kernel_is_checked_in_the_runs_precision():
    config = AttnConfig(attention={"backend": "_native_flash"}, mlp=CHUNKED)
    state = torch.get_rng_state()
    check_processors(config, torch.device("cpu"), torch.float32)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ProcessorError, match="failed its test"):
        check_processors(AttnConfig(attention={"backend": "_native_cudnn"}), torch.device("cpu"), torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("config", EXACT.values(), ids=EXACT)
def test_equals_stock_on_the_gpu(config):
    stock, ours = (model.cuda() for model in twins(lora=True, dtype=torch.float32))
    inputs = random_inputs(device="cuda")
    ours.enable_gradient_checkpointing()
    with ours.activate(AttnConfig(**config)):
        actual = outputs_and_gradients(ours, inputs)
    torch.testing.assert_close(actual, outputs_and_gradients(stock, stock_only(inputs)), rtol=1e-3, atol=1e-4)
