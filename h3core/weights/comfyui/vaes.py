"""Fill diffusers' two VAEs from ComfyUI's files, which differ in names, in row orders and in folded weight norms."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

from h3core.errors import CheckpointError
from h3core.weights import native
from h3core.weights.comfyui.quantized import QuantizedWeights

Track = Callable[[Sequence[str]], Iterable[str]]  # passes on the names of what is loaded, and shows the progress

CLASSES = {"vae": "AutoencoderKLMiniMaxH3", "audio_vae": "AutoencoderKLMiniMaxH3Audio"}
METADATA_KEYS = {"vae": "minimax_h3_video_vae", "audio_vae": "minimax_h3_audio_vae"}
STATISTICS = ("latents_mean", "latents_std")
UNUSED = {*STATISTICS, "decoder.mask_token"}
VIDEO_NAMES = {  # diffusers' and ComfyUI's
    r"\.down_blocks\.(\d+)\.resnets\.": r".down.\1.block.",
    r"\.down_blocks\.(\d+)\.downsamplers\.0\.": r".down.\1.downsample.",
    r"\.conv_shortcut\.": ".nin_shortcut.",
    r"^decoder\.proj_in\.": "decoder.x_embedder.",
    r"\.attn\.to_out\.0\.": ".attn.to_out.",
    r"\.attn\.to_[qkv]\.": ".attn.to_qkv.",
    r"\.ff\.net\.0\.proj\.": ".ff.w1.",
    r"\.ff\.net\.2\.": ".ff.w2.",
}
FLOAT32 = re.compile(r"(^|\.)(encoder|quant_conv|norm1|norm2|norm_out|scale1|scale2)(\.|$)")  # as the stock loader's


class VaeFile:
    """One of ComfyUI's VAE files, checked against the base's `config` for that component."""

    def __init__(self, component: str, weights: QuantizedWeights, config: dict[str, Any]) -> None:
        self.component, self.weights = component, weights
        self.config = config | self._statistics(config)
        self.shapes: dict[str, list[int]] = {}  # by the file's names
        for name, tensor in self._empty_model().state_dict().items():
            stored = self._stored_name(name)
            self.shapes[stored] = [3 * len(tensor), *tensor.shape[1:]] if ".to_qkv." in stored else list(tensor.shape)
        weights.check_shapes(self.shapes)
        if unknown := set(weights.names) - self.shapes.keys() - UNUSED:
            problem = f"{weights.place} has {min(unknown)}, which the base's {component}/config.json does not expect."
            raise CheckpointError(f"{problem} It is for another model.")

    def load(
        self, dtype: torch.dtype, track: Track = iter, *, decoder: bool = True, device: torch.device | None = None
    ) -> Any:
        """Load the stock class, reading each tensor straight onto `device`. `dtype` is the video decoder's."""
        model = self._empty_model()
        if not decoder:
            model.decoder = None
        state = {}
        for name in track(list(model.state_dict())):
            stored = self._stored_name(name)
            weight = self.weights.weight(stored, self.shapes[stored], device or "cpu")
            if self.component == "vae":
                weight = native.take_rows(weight, name, "interleaved", model.config.decoder_attention_head_dim)
            stays_float32 = self.component == "audio_vae" or FLOAT32.search(name)
            state[name] = weight.to(torch.float32 if stays_float32 else dtype, copy=True)
        model.load_state_dict(state, assign=True)
        torch.nn.Module.to(model, device)  # the buffers that are computed
        return model.eval().requires_grad_(False)

    def _empty_model(self) -> Any:
        with (
            init_empty_weights(include_buffers=False),
            warnings.catch_warnings(action="ignore", category=FutureWarning),
        ):
            model = getattr(diffusers, CLASSES[self.component]).from_config(self.config)
            fold_weight_norms(model)
        return model

    def _stored_name(self, name: str) -> str:
        if self.component == "vae":
            for pattern, replacement in VIDEO_NAMES.items():
                name = re.sub(pattern, replacement, name)
        return name

    def _statistics(self, config: dict[str, Any]) -> dict[str, Any]:
        """The latents' mean and deviation from the metadata; the tensors of those names may be rounded to float16."""
        place = self.weights.place
        try:
            about = dict(json.loads(self.weights.shards.metadata.get(METADATA_KEYS[self.component], "{}")))
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"The metadata of {place} is damaged ({error}). Download it again.") from None
        for key in ("clip_length", "token_drop"):  # no shape shows them
            if key in config and about.get(f"vae_{key}", config[key]) != config[key]:
                problem = f"{place} has a {key} of {about[f'vae_{key}']}, but the base's config says {config[key]}."
                raise CheckpointError(f"{problem} It is for another model.")
        return {key: about[key] for key in STATISTICS if key in about}


def fold_weight_norms(model: torch.nn.Module) -> None:
    for layer in [layer for layer in model.modules() if hasattr(layer, "weight_g")]:
        torch.nn.utils.remove_weight_norm(layer)
