"""MiniMax's and ComfyUI's names and row orders. Two differences from diffusers change no shape, so they fail silently:
Q, K and V are one matrix, stacked or head by head; and the SwiGLU input's halves are the other way round.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

import torch

Qkv = Literal["stacked", "interleaved"]
QKV = ("to_q", "to_k", "to_v")
PREFIXES = {
    "blocks.": "transformer_blocks.",
    "token_refiner.blocks.": "token_refiner.refiner_blocks.",
    "time_embedder.proj_in.": "time_embedder.linear_1.",
    "time_embedder.proj_out.": "time_embedder.linear_2.",
    "video_patch_proj.": "proj_in.",
    "audio_patch_proj.": "audio_proj_in.",
    "condition_proj.": "context_embedder.",
    "final_layer.norm.": "norm_out.norm.",
    "final_layer.adaln_proj.linear.": "norm_out.linear.",
    "final_layer.video_out.": "proj_out.",
    "final_layer.audio_out.": "audio_proj_out.",
}
PARTS = {
    ".q_norm.": ".norm_q.",
    ".k_norm.": ".norm_k.",
    ".out_proj.": ".to_out.0.",
    ".mlp.fc1.": ".ff.net.0.proj.",
    ".mlp.fc2.": ".ff.net.2.",
}


def rename(name: str, to_native: bool) -> str:
    for table, at_start in ((PREFIXES, True), (PARTS, False)):
        for pair in table.items():
            old, new = pair[::-1] if to_native else pair
            if name.startswith(old) if at_start else old in name:
                name = name.replace(old, new, 1)
                break
    return name


def native_name(name: str) -> str:
    """Name the native tensor that contains the diffusers tensor `name`."""
    return re.sub(r"\.to_[qkv]\.", ".qkv_proj.", rename(name, to_native=True))


def diffusers_names(native: str) -> list[str]:
    name = rename(native, to_native=False)
    return [name.replace("qkv_proj", part) for part in QKV] if ".qkv_proj." in name else [name]


def by_native_name(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[native_name(name)].append(name)
    return groups


def take_rows(rows: torch.Tensor, name: str, qkv: Qkv, head_dim: int) -> torch.Tensor:
    """Cut the diffusers tensor `name` out of the native one that contains it."""
    part = next((index for index, part in enumerate(QKV) if f".{part}." in name), None)
    if part is None:
        return swap_halves(rows) if ".ff.net.0.proj." in name else rows
    return rows.chunk(3)[part] if qkv == "stacked" else rows.unflatten(0, (-1, 3, head_dim))[:, part].flatten(0, 1)


def join_rows(parts: Sequence[torch.Tensor], native: str) -> torch.Tensor:
    """Join diffusers tensors, in the order of `diffusers_names`, into one stacked native tensor."""
    rows = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    return swap_halves(rows) if ".mlp.fc1." in native else rows


def swap_halves(rows: torch.Tensor) -> torch.Tensor:
    return torch.cat(rows.chunk(2)[::-1])
