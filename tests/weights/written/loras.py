"""Write a random LoRA in each dialect."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from tests.weights.written.layout import as_stock, grouped
from tests.weights.written.transformer import CONFIG, RENAMES, stock_outputs

RANK = 4
ADAPTED = r".*\.(to_q|to_k|to_v|to_out\.0|ff\.net\.0\.proj|ff\.net\.2)\.weight"


class Dialect(NamedTuple):
    key: Callable[[str], str]  # from a layer's name to the start of its keys
    endings: tuple[str, str] = ("lora_A.weight", "lora_B.weight")
    alpha: Callable[[str], float] = lambda layer: RANK
    alpha_tensors: bool = False
    metadata: dict[str, str] | None = None
    native_names: bool = True
    gate_first: bool = True
    interleaved: bool = False


def in_diffusers_names(partition, gate_first=False):
    """An alpha of 6, but of 1 for V. `gate_first` is SimpleTuner's flag."""
    config = {"r": RANK, "lora_alpha": 6, "alpha_pattern": {"to_v": 1}}
    config |= {"swiglu_gate_first": True} if gate_first else {}
    return Dialect(
        f"{partition}.{{}}".format,
        alpha=lambda layer: 1 if layer.endswith("to_v") else 6,
        metadata={"lora_adapter_metadata": json.dumps({f"{partition}.{key}": value for key, value in config.items()})},
        native_names=False,
        gate_first=gate_first,
    )


DIALECTS = {
    "lora_comfyui": Dialect("diffusion_model.{}".format),
    "lora_comfyui_alphas": Dialect(
        "diffusion_model.{}".format, alpha=lambda layer: 1 if "mlp" in layer else 6, alpha_tensors=True
    ),
    "lora_comfyui_metadata_alpha": Dialect("diffusion_model.{}".format, alpha=lambda _: 3, metadata={"alpha": "3"}),
    "lora_kohya": Dialect(
        lambda layer: "lora_unet_" + layer.replace(".", "_"),
        ("lora_down.weight", "lora_up.weight"),
        alpha=lambda _: 2,
        alpha_tensors=True,
    ),
    "lora_diffsynth_interleaved": Dialect(str, ("lora_A.default.weight", "lora_B.default.weight"), interleaved=True),
    "lora_diffusers": in_diffusers_names("transformer"),
    "lora_diffusers_ref": in_diffusers_names("transformer_ref"),
    "lora_simpletuner": in_diffusers_names("transformer", gate_first=True),
}


def random_lora(state, dialect):
    """A LoRA file's tensors, and the weights of `state` that it changes, with the changes added."""
    adapted = [name for name in state if re.fullmatch(ADAPTED, name)]
    head_dim = CONFIG["attention_head_dim"] if dialect.interleaved else None
    tensors, weights = {}, {}
    for key, names in grouped(adapted, RENAMES if dialect.native_names else []).items():
        layer, (rows, columns) = key.removesuffix(".weight"), state[names[0]].shape
        down, up = 0.1 * torch.randn(RANK, columns), 0.1 * torch.randn(len(names) * rows, RANK)
        parts = dict(zip(dialect.endings, (down, up), strict=True))
        if dialect.alpha_tensors:
            parts["alpha"] = torch.tensor(float(dialect.alpha(layer)))
        tensors |= {f"{dialect.key(layer)}.{ending}": tensor for ending, tensor in parts.items()}
        change = dialect.alpha(layer) / RANK * up @ down
        changes = as_stock(change, names, head_dim) if dialect.gate_first else {key: change}
        weights |= {name: state[name] + changes[name] for name in names}
    return tensors, weights


def write_loras(folder, model, inputs):
    """Write a LoRA for `model` in every dialect. Returns the outputs with each."""
    expected = {}
    for name, dialect in DIALECTS.items():
        tensors, weights = random_lora(model.state_dict(), dialect)
        save_file(tensors, folder / f"{name}.safetensors", dialect.metadata)
        expected |= stock_outputs(name, model, weights, inputs)
    return expected
