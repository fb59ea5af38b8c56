"""Write a pruned file from an unpruned model, and LoRAs with AdaLN keys. None of it uses h3core's projection."""

import torch
from safetensors.torch import load_file, save_file

from h3core.weights.convert import convert
from tests.weights.written.layout import grouped
from tests.weights.written.transformer import RENAMES


def adaln_layers(model):
    return [name for name, _ in model.named_modules() if name.endswith(("adaln_proj.linear", "norm_out.linear"))]


def native(layer):
    return next(iter(grouped([f"{layer}.weight"], RENAMES))).removesuffix(".weight")


@torch.no_grad()
def write_pruned(model, folder, path, seed=0):
    """Prune `model`, which is saved in `folder`, to 8 columns. Each seed gives a table in another basis.

    Returns the mean of AdaLN's input, and the matrix that takes a row of the table to the rest of that input.
    """
    curve = torch.nn.functional.silu(model.time_embedder(model.time_proj(torch.linspace(0, 1, 1025)))).double()
    mean, generator = curve.mean(dim=0), torch.Generator().manual_seed(seed)
    turn = torch.linalg.qr(torch.randn(8, 8, generator=generator, dtype=torch.float64)).Q
    basis = torch.linalg.svd(curve - mean, full_matrices=False).Vh[:8].T @ turn
    offset = torch.randn(8, generator=generator, dtype=torch.float64)  # a table need not be centred
    table, mean = (curve - mean) @ basis + offset, mean - basis @ offset
    convert(folder, path, "comfyui")
    tensors = {key: value.clone() for key, value in load_file(path).items() if "time_embedder" not in key}
    for key in map(native, adaln_layers(model)):
        weight = tensors[f"{key}.weight"].double()
        tensors[f"{key}.weight"] = (weight @ basis).float()
        tensors[f"{key}.bias"] += (weight @ mean).float()
    path.unlink()
    save_file(tensors | {"adaln_t_table": table.float().contiguous()}, path)
    return mean.float(), basis.float()


def write_adaln_lora(model, path):
    """Write a LoRA on every AdaLN layer and one MLP layer, in native names. Returns each layer's change."""
    tensors, changes, generator = {}, {}, torch.Generator().manual_seed(5)
    for layer in [*adaln_layers(model), "transformer_blocks.0.ff.net.2"]:
        rows, columns = model.get_submodule(layer).weight.shape
        rank = 2 if "ff" in layer else 4
        down, up = (0.2 * torch.randn(shape, generator=generator) for shape in ((rank, columns), (rows, rank)))
        tensors |= {f"{native(layer)}.lora_A.weight": down, f"{native(layer)}.lora_B.weight": up}
        changes[f"{layer}.weight"] = up @ down
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)
    return changes
