"""A stored transformer under diffusers' names: a diffusers folder, a ComfyUI file, or MiniMax's own shards."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch

from h3core.errors import CheckpointError, ConfigError
from h3core.files import read_json
from h3core.weights import codes, kinds, native
from h3core.weights.codes import Coding
from h3core.weights.remote import peek
from h3core.weights.shards import Shards, open_weights

TIME_TABLE, ROPE = "adaln_t_table", "rope.inv_freq"
PATCH = (1, 2, 2)
SIDE_TENSORS = (".weight_scale", ".comfy_quant", ".input_scale")
WRAPPERS = ("model.diffusion_model.", "diffusion_model.", "")


class DiffusersSource:
    """A transformer in diffusers' layout. `meta_tensors` has the shapes and dtypes, and `weight` reads a value."""

    qkv: native.Qkv | None = None  # the order in which it is read; diffusers' layout has none

    def __init__(self, path: Path, shards: Shards | None = None) -> None:
        self.path, self.shards = path, shards or Shards(path)
        self.config: dict[str, Any] = {k: v for k, v in (read_json(path / "config.json") or {}).items() if k[0] != "_"}
        self.meta_tensors = self.shards.meta_tensors
        self.codings: dict[str, Coding] = {}  # of the quantised weights
        self.time_table: torch.Tensor | None = None  # of a pruned file

    def weight(self, name: str) -> torch.Tensor:
        return self.shards[name]

    def codes(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """A quantised weight's codes (fp8 as uint8), and a float32 scale for each row."""
        raise KeyError(name)


class NativeSource(DiffusersSource):
    qkv: native.Qkv

    def __init__(self, path: Path, shards: Shards, qkv: native.Qkv) -> None:
        self.path, self.shards, self.qkv = path, shards, qkv
        prefix = next((wrapper for wrapper in WRAPPERS if f"{wrapper}video_patch_proj.weight" in shards), None)
        if prefix is None:
            kind = "a LoRA" if any("lora" in name for name in shards) else "not a complete MiniMax H3 transformer"
            raise CheckpointError(f"{path} is {kind}: it lacks video_patch_proj.weight. For shards, give their folder.")
        self.prefix = prefix
        stored = {
            name.removeprefix(prefix): form for name, form in shards.meta_tensors.items() if name.startswith(prefix)
        }
        self.time_table = self._stored(TIME_TABLE).float().clone() if TIME_TABLE in stored else None
        self.meta_tensors, self.codings = {}, {}
        # Dequantised weights take the dtype of a projection that is never quantised. A pruned file's float16 is not it.
        is_float32 = stored.get("condition_proj.weight", torch.empty(0)).dtype == torch.float32
        dtype = torch.float32 if is_float32 else torch.bfloat16
        for key, form in stored.items():
            if key not in (TIME_TABLE, ROPE) and not key.endswith(SIDE_TENSORS):
                coding, names = self._coding(key, form), native.diffusers_names(key)
                for name in names:
                    like = form[: len(form) // len(names)] if form.ndim else form
                    self.meta_tensors[name] = like.to(dtype) if coding else like
                    self.codings |= {name: coding} if coding else {}
        try:
            self.config = dimensions(self.meta_tensors, self._stored(ROPE) if ROPE in stored else None)
        except KeyError as error:
            missing = native.native_name(error.args[0])
            raise CheckpointError(f"{path} is not a complete MiniMax H3 transformer: it lacks {missing}.") from None

    def _stored(self, key: str) -> torch.Tensor:
        return self.shards[self.prefix + key]

    def _coding(self, key: str, form: torch.Tensor) -> Coding | None:
        layer = key.removesuffix(".weight")
        has = {side for side in SIDE_TENSORS if self.prefix + layer + side in self.shards}
        if not has and form.element_size() > 1:
            return None
        try:
            if not has >= {".comfy_quant", ".weight_scale"}:
                raise ValueError(f"it is {form.dtype} without a .comfy_quant and a .weight_scale")
            coding = Coding.read(self._stored(f"{layer}.comfy_quant"))
            scales = self.shards.meta_tensors[f"{self.prefix}{layer}.weight_scale"].numel()
            if not coding.fits(form, scales):
                raise ValueError(f"{form.dtype} {list(form.shape)} with {scales} scales does not fit {coding}")
        except ValueError as error:
            raise CheckpointError(f"{self.path}, {layer}: {error}. Use a bf16, int8 or fp8 file.") from None
        return coding

    def _rows(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        return native.take_rows(tensor, name, self.qkv, self.config["attention_head_dim"])

    def codes(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        key = native.native_name(name)
        values = self._stored(key)
        scales = self._stored(f"{key}_scale").float().reshape(-1, 1).expand(len(values), 1)
        values = values.view(torch.uint8) if self.codings[name].scheme == "fp8" else values
        return self._rows(values, name), self._rows(scales, name).contiguous()

    def weight(self, name: str) -> torch.Tensor:
        if (coding := self.codings.get(name)) is None:
            return self._rows(self._stored(native.native_name(name)), name)
        values, scales = self.codes(name)
        weight = values.view(codes.DTYPES[coding.scheme]).float().mul_(scales)
        return codes.rotate_groups(weight, codes.rotation_matrix(coding.group)) if coding.group else weight


def dimensions(meta_tensors: dict[str, torch.Tensor], frequencies: torch.Tensor | None) -> dict[str, Any]:
    """Work out the stock class's config from the shapes of the weights."""

    def count(prefix: str) -> int:
        matches = (re.match(rf"{prefix}\.(\d+)\.", name) for name in meta_tensors)
        return 1 + max((int(match[1]) for match in matches if match), default=-1)

    block = "transformer_blocks.0"
    head_dim = len(meta_tensors[f"{block}.attn.norm_q.weight"])
    config: dict[str, Any] = {
        "hidden_size": len(meta_tensors["proj_in.weight"]),
        "in_channels": meta_tensors["proj_in.weight"].shape[1] // (PATCH[1] * PATCH[2]),
        "audio_in_channels": meta_tensors["audio_proj_in.weight"].shape[1],
        "text_dim": meta_tensors["context_embedder.weight"].shape[1],
        "attention_head_dim": head_dim,
        "num_attention_heads": len(meta_tensors[f"{block}.attn.to_q.weight"]) // head_dim,
        "ffn_dim": meta_tensors[f"{block}.ff.net.2.weight"].shape[1],
        "time_embed_dim": meta_tensors[f"{block}.adaln_proj.linear.weight"].shape[1],
        "num_layers": count("transformer_blocks"),
        "num_refiner_layers": count("token_refiner.refiner_blocks"),
    }
    if (first := meta_tensors.get("time_embedder.linear_1.weight")) is not None:
        config |= {"time_embed_hidden_dim": first.shape[0], "freq_dim": first.shape[1]}
    if frequencies is not None and (n := len(frequencies)) > 1:  # frequency i is theta ** (-i / n)
        digits = 5 if frequencies.dtype == torch.float32 else 2
        config |= {"rope_freq_dim": n, "rope_theta": float(f"{frequencies[-1].item() ** (-n / (n - 1)):.{digits}g}")}
    return config


def open_source(path: Path, qkv: native.Qkv | None = None) -> DiffusersSource:
    """Open a transformer. Without `qkv`, a file is read as stacked (ComfyUI), a folder as interleaved (MiniMax)."""
    return source_of(path, open_weights(path), qkv)


def peek_source(name: str, qkv: native.Qkv | None = None) -> DiffusersSource:
    """Like `open_source`, also for a name on the hub. From the hub it reads only headers and tiny tensors."""
    return source_of(*peek(name), qkv)


def source_of(path: Path, shards: Shards, qkv: native.Qkv | None) -> DiffusersSource:
    kind = kinds.identify(shards.meta_tensors, shards.metadata)
    if kind not in (kinds.TRANSFORMER, kinds.LORA, kinds.UNKNOWN):
        raise ConfigError("", kinds.misplaced(path, kind, kinds.TRANSFORMER))
    if not path.is_dir():
        return NativeSource(path, shards, qkv or "stacked")
    if "proj_in.weight" not in shards:
        return NativeSource(path, shards, qkv or "interleaved")
    if qkv == "interleaved":
        raise CheckpointError(f"{path} is in diffusers' layout, which has no QKV order. Leave that setting out.")
    if read_json(path / "config.json") is None:
        raise CheckpointError(f"{path} has no readable config.json. Download it again.")
    return DiffusersSource(path, shards)
