"""Which of Qwen3-VL's tensors H3 uses, and under which names a file stores them: ComfyUI's or transformers'."""

from __future__ import annotations

import re
from typing import Any

import torch

from h3core.weights.comfyui.quantized import QuantizedWeights

TEXT_LAYER = 50
TABLE = "embed_tokens.weight"


def is_needed(name: str, vision: bool = False) -> bool:
    layer = re.search(r"\blayers\.(\d+)\.", name)
    if layer is not None:
        return int(layer[1]) < TEXT_LAYER
    return "embed_tokens" in name or (vision and "visual." in name)


class EncoderWeights:
    """The encoder's tensors, read when they are asked for. `text_config` is the base's, as a Qwen3VLTextConfig."""

    def __init__(self, weights: QuantizedWeights, text_config: Any) -> None:
        from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextDecoderLayer

        self.weights = weights
        self.table = next((name for name in weights.names if name.endswith(TABLE)), TABLE)
        self.prefix = self.table.removesuffix(TABLE)
        with torch.device("meta"):
            layer = Qwen3VLTextDecoderLayer(text_config, 0).state_dict()
        shapes = {self.table: (text_config.vocab_size, text_config.hidden_size)}
        for index in range(TEXT_LAYER):
            shapes |= {f"{self.prefix}layers.{index}.{key}": tensor.shape for key, tensor in layer.items()}
        weights.check_shapes(shapes)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.weights.rows(self.table, tokens.cpu())

    def read_layer(self, index: int, layer: torch.nn.Module) -> None:
        """Overwrite `layer` with the text layer `index`. Quantised weights are dequantised on its device."""
        for key, tensor in layer.state_dict().items():
            tensor.copy_(self.weights.weight(f"{self.prefix}layers.{index}.{key}", tensor.shape, tensor.device))

    def read_tower(self, tower: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        """Fill an empty vision tower."""
        first = next((name for name in self.weights.names if "visual." in name), "")
        prefix = first.partition("visual.")[0] + "visual."
        shapes = {prefix + key: tensor.shape for key, tensor in tower.state_dict().items()}
        self.weights.check_shapes(shapes)
        state = {
            name.removeprefix(prefix): self.weights.weight(name, shape, device).to(dtype, copy=True)
            for name, shape in shapes.items()
        }
        tower.load_state_dict(state, assign=True)
        tower.to(device)
