"""Write a random transformer as each kind of single file, and as a diffusers folder."""

import re
from functools import partial

import numpy as np
import torch
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import save_file

from tests.support import random_inputs, stock_only
from tests.weights.written.layout import lay_out
from tests.weights.written.random_models import random_model
from tests.weights.written.storage import as_floats, as_fp8, as_int8

# Heads have the released width, which a LoRA's file cannot state. RoPE is not the default, so it has to be read.
CONFIG = {
    **{"num_layers": 2, "num_refiner_layers": 1, "hidden_size": 64, "ffn_dim": 128, "text_dim": 32},
    **{"num_attention_heads": 2, "attention_head_dim": 128, "rope_freq_dim": 12, "rope_theta": 500.0},
    **{"freq_dim": 32, "time_embed_hidden_dim": 56, "time_embed_dim": 48},
}
RENAMES = [
    (r"^transformer_blocks\.", "blocks."),
    (r"\.refiner_blocks\.", ".blocks."),
    (r"\.to_[qkv]\.", ".qkv_proj."),
    (r"\.to_out\.0\.", ".out_proj."),
    (r"\.norm_([qk])\.", r".\1_norm."),
    (r"\.ff\.net\.0\.proj\.", ".mlp.fc1."),
    (r"\.ff\.net\.2\.", ".mlp.fc2."),
    (r"^proj_in\.", "video_patch_proj."),
    (r"^audio_proj_in\.", "audio_patch_proj."),
    (r"^context_embedder\.", "condition_proj."),
    (r"\.linear_1\.", ".proj_in."),
    (r"\.linear_2\.", ".proj_out."),
    (r"^norm_out\.linear\.", "final_layer.adaln_proj.linear."),
    (r"^norm_out\.", "final_layer."),
    (r"^proj_out\.", "final_layer.video_out."),
    (r"^audio_proj_out\.", "final_layer.audio_out."),
]
LARGE = r"blocks\.\d+\.(attn\.qkv_proj|attn\.out_proj|mlp\.fc1|mlp\.fc2)\.weight"
LARGE_OR_ADALN = rf"{LARGE}|blocks\.\d+\.adaln_proj\.linear\.weight"


def forward_inputs():
    """One call's arguments. Two times fall between a time table's rows, and the first frame's is on its last row."""
    inputs = stock_only(random_inputs(CONFIG))
    inputs["timestep_indices"][inputs["video_indices"][:6]] = len(inputs["timestep"])
    inputs["timestep"] = torch.cat([inputs["timestep"], torch.ones(1)])
    return inputs


def stock_outputs(name, model, weights, inputs):
    """What `model` gives with `weights` in place of its own, under the keys for the file `name`."""
    video, audio = torch.func.functional_call(model, weights, kwargs=inputs | {"return_dict": False})
    return {f"{name}.video": video, f"{name}.audio": audio}


def pruned_model(times):
    """A stock model whose AdaLN layers are fed a time table's rows for `times`, and that table."""
    model = random_model(MiniMaxH3Transformer3DModel, **CONFIG | {"time_embed_dim": 8})
    grid = torch.linspace(0, 1, 1025)
    table = 0.3 * torch.cos(grid[:, None] * torch.arange(8)) + 0.03 * torch.randn(1025, 8)  # neighbours differ clearly
    rows = torch.tensor(np.stack([np.interp(times, grid, column) for column in table.T], axis=1)).float()
    for layer in (model.norm_out, *(block.adaln_proj for block in model.transformer_blocks)):
        layer.linear.register_forward_pre_hook(lambda *_: (rows,))
    return model, table


def single_file(model, table=None, interleaved=False, quantise=None):
    """The file's tensors, and the weights that they stand for. With `table` it is pruned."""
    pruned = table is not None

    def store(key, tensor):
        if quantise and re.fullmatch(LARGE if pruned else LARGE_OR_ADALN, key):
            return quantise(tensor)
        return as_floats(tensor, torch.float16 if pruned and "adaln_proj" in key else torch.float32)

    state = {name: tensor for name, tensor in model.state_dict().items() if not (pruned and "time_embedder" in name)}
    tensors, weights = lay_out(state, RENAMES, store, CONFIG["attention_head_dim"] if interleaved else None)
    return tensors | {"rope.inv_freq": model.rope.inv_freq} | ({"adaln_t_table": table} if pruned else {}), weights


def write_transformers(folder, model, inputs):
    """Write every form of `model`, and of a pruned one. Returns each file's outputs."""
    pruned, table = pruned_model(inputs["timestep"])
    files = {
        "model_stacked": single_file(model),
        "model_interleaved": single_file(model, interleaved=True),
        "model_interleaved_fp8_rows": single_file(model, interleaved=True, quantise=partial(as_fp8, per_row=True)),
        "model_int8_convrot_nested": single_file(model, quantise=partial(as_int8, group=16, nested=True)),
        "model_pruned": single_file(pruned, table),
        "model_pruned_int8": single_file(pruned, table, quantise=as_int8),
        "model_pruned_int8_convrot": single_file(pruned, table, quantise=partial(as_int8, group=64)),
        "model_pruned_fp8": single_file(pruned, table, quantise=as_fp8),
    }
    model.save_pretrained(folder / "diffusers")
    expected = {}
    for name, (tensors, weights) in files.items():
        save_file(tensors, folder / f"{name}.safetensors")
        expected |= stock_outputs(name, pruned if "pruned" in name else model, weights, inputs)
    return expected
