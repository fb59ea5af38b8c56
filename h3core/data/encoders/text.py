"""Qwen3-VL's hidden state 50, with one layer in memory at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import MINIMAX_H3_TEXT_TAG

from h3core.data.conditions import Prompt
from h3core.data.encoders.vision import Presented, Vision
from h3core.reporting.console import progress
from h3core.weights.comfyui.files import encoder_config, open_encoder_weights
from h3core.weights.comfyui.text_encoder import TEXT_LAYER, is_needed
from h3core.weights.pretrained import Pretrained

__all__ = ["TEXT_LAYER", "TextEncoder", "is_needed"]


class TextEncoder:
    """The stock text model, cut to one layer and without its final norm. Each of the 50 layers is read from disk
    into it in turn, and all captions pass through before the next.
    """

    def __init__(self, model: Pretrained, device: torch.device, dtype: torch.dtype, vision: bool = False) -> None:
        from transformers import Qwen2Tokenizer, Qwen3VLTextModel

        self.device, self.dtype = device, dtype
        self.tokenizer: Any = Qwen2Tokenizer.from_pretrained(model.folder("tokenizer"))
        self.weights = open_encoder_weights(model, vision)
        config = encoder_config(model).text_config
        config.num_hidden_layers = 1
        with torch.device("meta"):
            self.stack = Qwen3VLTextModel(config).eval().requires_grad_(False)
        self.stack.norm, self.stack.rotary_emb = torch.nn.Identity(), type(self.stack.rotary_emb)(config).to(device)
        self.stack.layers[0].to(dtype).to_empty(device=device)
        self.vision = Vision(model, self.weights, self.tokenizer, device, dtype) if vision else None

    def __call__(self, prompts: Sequence[Prompt]) -> list[dict[str, torch.Tensor]]:
        batch = [self.present(prompt) for prompt in prompts]
        self.run_layers(batch)
        return [{"embeds": prompt.states[0], "tags": prompt.tags} for prompt in batch]

    def present(self, prompt: Prompt) -> Presented:
        """Turn a prompt into the input of the first text layer."""
        if self.vision and prompt.conditions:
            return self.vision(prompt)
        tokens = torch.tensor(self.tokenizer(prompt.text, add_special_tokens=False)["input_ids"], dtype=torch.long)
        return Presented(self.weights.embed(tokens)[None].to(self.dtype), torch.full_like(tokens, MINIMAX_H3_TEXT_TAG))

    def run_layers(self, batch: Sequence[Presented]) -> None:
        """Take each prompt's states through all the layers, in place."""
        with progress("Text encoder layers", TEXT_LAYER, transient=True) as bar:
            for layer in range(TEXT_LAYER):
                self.weights.read_layer(layer, self.stack.layers[0])
                for prompt in batch:  # one by one: padding would change the kernels' rounding
                    prompt.states.copy_(self.run_layer(layer, prompt))
                bar.update()

    def run_layer(self, layer: int, prompt: Presented) -> torch.Tensor:
        states: torch.Tensor = self.stack(
            inputs_embeds=prompt.states.to(self.device),
            position_ids=None if prompt.position_ids is None else prompt.position_ids.to(self.device),
            visual_pos_masks=prompt.picture_rows,
            deepstack_visual_embeds=prompt.additions[layer : layer + 1],
            use_cache=False,
        ).last_hidden_state
        return states
