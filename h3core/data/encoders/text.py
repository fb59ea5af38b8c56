"""Qwen3-VL's hidden state 50, with one layer in memory at a time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import MINIMAX_H3_TEXT_TAG

from h3core.data.conditions import Prompt
from h3core.data.encoders.vision import Presented, Vision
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

    def __init__(self, model: Pretrained, device: torch.device, dtype: torch.dtype, vision: bool = False) -> None:
        from transformers import Qwen2Tokenizer, Qwen3VLConfig, Qwen3VLTextModel

        self.device, self.dtype = device, dtype
        self.tokenizer: Any = Qwen2Tokenizer.from_pretrained(model.folder("tokenizer"))
        files = model.shards_with("text_encoder", lambda name: is_needed(name) or (vision and "visual." in name))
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
        self.table = table
        self.vision = Vision(model, self.weights, table, self.tokenizer, device, dtype) if vision else None

    def __call__(self, prompts: Sequence[Prompt]) -> list[dict[str, torch.Tensor]]:
        table = self.weights[self.table]  # mapped; only the rows used are read
        batch = [self.vision(p) if self.vision and p.conditions else self.present(p.text, table) for p in prompts]
        for layer in range(TEXT_LAYER):
            for key, weight in self.stack.layers[0].state_dict().items():
                weight.copy_(self.weights[f"{self.prefix}layers.{layer}.{key}"])
            for prompt in batch:  # one by one: padding would change the kernels' rounding
                prompt.states.copy_(self.run_layer(layer, prompt))
        return [{"embeds": prompt.states[0], "tags": prompt.tags} for prompt in batch]

    def present(self, text: str, table: torch.Tensor) -> Presented:
        tokens = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        return Presented(table[tokens][None].to(self.dtype), torch.full((len(tokens),), MINIMAX_H3_TEXT_TAG))

    def run_layer(self, layer: int, prompt: Presented) -> torch.Tensor:
        states: torch.Tensor = self.stack(
            inputs_embeds=prompt.states.to(self.device),
            position_ids=None if prompt.position_ids is None else prompt.position_ids.to(self.device),
            visual_pos_masks=prompt.picture_rows,
            deepstack_visual_embeds=prompt.additions[layer : layer + 1],
            use_cache=False,
        ).last_hidden_state
        return states
