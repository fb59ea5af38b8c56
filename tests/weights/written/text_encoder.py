"""Write the miniature's text encoder as each of ComfyUI's files, and one larger nvfp4 layer."""

import json
import re

import torch
from safetensors.torch import save_file
from transformers import Qwen3VLForConditionalGeneration

from tests.weights.written.layout import lay_out
from tests.weights.written.storage import as_floats, as_fp8, as_int8, as_nvfp4

LAYERS = 50
RENAMES = [(r"^language_model\.", "model.")]
LEFT_OUT = (f"language_model.layers.{LAYERS}.", "language_model.norm.")
PROJECTION = r"model\.layers\..*_proj\.weight"
AFTER_NORM = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}


def in_bf16(key, tensor):
    return as_floats(tensor, torch.bfloat16)


def in_int8(key, tensor):
    if re.fullmatch(PROJECTION, key):
        return as_int8(tensor, group=4 if tensor.shape[1] % 16 else 16)
    return in_bf16(key, tensor)


def in_fp8(key, tensor):
    return as_fp8(tensor) if re.fullmatch(PROJECTION, key) else in_bf16(key, tensor)


def in_nvfp4(key, tensor):
    if re.fullmatch(PROJECTION, key):
        return as_nvfp4(tensor, awq=key.endswith(("o_proj.weight", "down_proj.weight")))
    return as_int8(tensor) if "embed_tokens" in key else in_bf16(key, tensor)


FORMS = {
    "text_encoder_fp32": lambda key, tensor: as_floats(tensor),
    "text_encoder_bf16": in_bf16,
    "text_encoder_int8_convrot": in_int8,
    "text_encoder_fp8": in_fp8,
    "text_encoder_nvfp4_awq": in_nvfp4,
}


def with_scales_in_norms(state):
    """The same function, with a random scale moved from each norm to the layers after it, as AWQ does."""
    state = dict(state)
    for index in range(LAYERS):
        for norm, layers in AFTER_NORM.items():
            norm_name, *names = (f"language_model.layers.{index}.{part}.weight" for part in (norm, *layers))
            scale = 0.5 + torch.rand_like(state[norm_name])
            state |= {norm_name: state[norm_name] / scale} | {name: state[name] * scale for name in names}
    return state


def encoder_inputs(config):
    """The stock arguments for some words, and for the same words after a picture of 4 x 4 patches."""
    words = torch.randint(10, config.text_config.vocab_size, (9,)).tolist()
    picture = [config.vision_start_token_id, *[config.image_token_id] * 4, config.vision_end_token_id]
    tokens, vision = torch.tensor([picture + words]), config.vision_config
    return {
        "text": {"input_ids": torch.tensor([words])},
        "picture": {
            "input_ids": tokens,
            "mm_token_type_ids": (tokens == config.image_token_id).long(),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "pixel_values": torch.randn(16, 3 * vision.temporal_patch_size * vision.patch_size**2),
        },
    }


def write_text_encoders(folder, checkpoint):
    """Write every form of the checkpoint's encoder. Returns the inputs, and each file's hidden states for them."""
    model = Qwen3VLForConditionalGeneration.from_pretrained(checkpoint / "text_encoder", dtype=torch.float32).model
    state = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(LEFT_OUT)}
    about = {"num_hidden_layers": LAYERS, "output": f"unnormalized_hidden_after_layer_{LAYERS}"}
    calls, expected = encoder_inputs(model.config), {}
    for name, store in FORMS.items():
        awq = name.endswith("awq")
        tensors, weights = lay_out(with_scales_in_norms(state) if awq else state, RENAMES, store)
        save_file(tensors, folder / f"{name}.safetensors", None if awq else {"minimax_h3_te": json.dumps(about)})
        for call, arguments in calls.items():
            output = torch.func.functional_call(model, weights, kwargs=arguments | {"output_hidden_states": True})
            expected[f"{name}.{call}"] = output.hidden_states[LAYERS]
    return {f"{call}.{key}": value for call, arguments in calls.items() for key, value in arguments.items()}, expected


def write_nvfp4_layer(folder):
    """Write a layer whose scales fill two tiles by three, the last ones in part. Returns its weight."""
    weight = torch.randn(200, 176) * torch.rand(200, 1)
    tensors, weights = lay_out({"layer.weight": weight}, [], lambda _, rows: as_nvfp4(rows, awq=True, padded=False))
    save_file(tensors, folder / "nvfp4_layer.safetensors")
    return {"nvfp4_layer.folded": weights["layer.weight"]}
