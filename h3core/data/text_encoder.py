"""Qwen3-VL's hidden state 50, with one layer in memory at a time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import MINIMAX_H3_TEXT_TAG

from h3core.errors import CheckpointError
from h3core.weights.pretrained import Pretrained
from h3core.weights.shards import Shards

TEXT_LAYER = 50


def is_needed(name: str) -> bool:
    layer = re.search(r"\blayers\.(\d+)\.", name)
    return "embed_tokens" in name or (layer is not None and int(layer[1]) < TEXT_LAYER)


class TextEncoder:
    """The stock text model, cut to one layer and without its final norm. Each of the 50 layers is read from disk
    into it in turn, and all captions pass through before the next.
    """

    def __init__(self, model: Pretrained, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import Qwen2Tokenizer, Qwen3VLConfig, Qwen3VLTextModel

        self.device, self.dtype = device, dtype
        self.tokenizer: Any = Qwen2Tokenizer.from_pretrained(model.folder("tokenizer"))
        files = model.shards_with("text_encoder", is_needed)
        self.weights = Shards(model.folder("text_encoder", ["*.json"]), files=files)
        config = Qwen3VLConfig.from_pretrained(self.weights.folder).text_config
        config.num_hidden_layers = 1
        with torch.device("meta"):
            self.stack = Qwen3VLTextModel(config).eval().requires_grad_(False)
        self.stack.norm, self.stack.rotary_emb = torch.nn.Identity(), type(self.stack.rotary_emb)(config).to(device)
        self.stack.layers[0].to(dtype).to_empty(device=device)
        table = next((name for name in self.weights if name.endswith("embed_tokens.weight")), "embed_tokens.weight")
        self.prefix = table.removesuffix("embed_tokens.weight")
        names = (
            f"{self.prefix}layers.{i}.{key}" for i in range(TEXT_LAYER) for key in self.stack.layers[0].state_dict()
        )
        if missing := next((name for name in (table, *names) if name not in self.weights), None):
            raise CheckpointError(f"{self.weights.folder} lacks {missing}. Download it again.")

    def __call__(self, captions: Sequence[str]) -> list[dict[str, torch.Tensor]]:
        table = self.weights[f"{self.prefix}embed_tokens.weight"]  # mapped; only the rows used are read
        ids = (self.tokenizer(caption, add_special_tokens=False)["input_ids"] for caption in captions)
        states = [table[tokens][None].to(self.dtype) for tokens in ids]
        for layer in range(TEXT_LAYER):
            for key, weight in self.stack.layers[0].state_dict().items():
                weight.copy_(self.weights[f"{self.prefix}layers.{layer}.{key}"])
            for state in states:  # one by one: padding would change the kernels' rounding
                state.copy_(self.stack(inputs_embeds=state.to(self.device), use_cache=False).last_hidden_state)
        return [{"embeds": state[0], "tags": torch.full(state.shape[1:2], MINIMAX_H3_TEXT_TAG)} for state in states]
