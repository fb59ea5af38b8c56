"""Show Qwen3-VL a prompt's keyframes or references: the stock steps, run as far as its first text layer."""

from __future__ import annotations

from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from diffusers.modular_pipelines.minimax_h3 import encoders, references
from PIL import Image

from h3core.blocks import assemble
from h3core.data.conditions import Prompt, Source, condition_frames
from h3core.weights.comfyui.files import encoder_config
from h3core.weights.comfyui.text_encoder import EncoderWeights
from h3core.weights.pretrained import Pretrained


class Presented(NamedTuple):
    """A prompt on its way through the text layers, on the host."""

    states: torch.Tensor  # (1, tokens, width)
    tags: torch.Tensor
    position_ids: torch.Tensor | None = None
    picture_rows: torch.Tensor | None = None  # (1, tokens), true where a picture stands
    additions: tuple[torch.Tensor, ...] = ()  # to those rows, after each of the first layers


class TextLayersStub(torch.nn.Module):
    """Stands in for the text layers, and keeps what they would be handed."""

    def __init__(self, weights: EncoderWeights, dtype: torch.dtype, num_layers: int) -> None:
        super().__init__()
        self.embed_tokens = lambda ids: weights.embed(ids).to(ids.device, dtype)
        self.num_layers, self.handed = num_layers, SimpleNamespace()

    def get_input_embeddings(self) -> Any:
        return self.embed_tokens

    def forward(self, **arguments: Any) -> dict[str, Any]:
        self.handed = SimpleNamespace(**arguments)
        states = self.handed.inputs_embeds
        return {"last_hidden_state": states, "hidden_states": (states,) * self.num_layers}


class Vision:
    def __init__(
        self, model: Pretrained, weights: EncoderWeights, tokenizer: Any, device: torch.device, dtype: torch.dtype
    ) -> None:
        import transformers

        config = encoder_config(model)
        with torch.device("meta"):
            encoder = transformers.Qwen3VLForConditionalGeneration(config).eval().requires_grad_(False)
        # The rotary frequencies are computed, never loaded, so the tower is built again with real buffers.
        with init_empty_weights(include_buffers=False):
            tower = transformers.Qwen3VLVisionModel(encoder.model.visual.config)
        weights.read_tower(tower, device, dtype)
        encoder.model.visual = tower.eval().requires_grad_(False)
        self.text_layers = TextLayersStub(weights, dtype, config.text_config.num_hidden_layers)
        encoder.model.language_model = self.text_layers
        encoder.lm_head = torch.nn.Identity()  # the stock steps may call it, but never read its result

        processor = transformers.Qwen3VLProcessor.from_pretrained(model.folder("processor"))
        self.encoder = encoder
        parts = {"text_encoder": encoder, "tokenizer": tokenizer, "processor": processor}
        self.keyframes, self.references = (
            assemble(model.geometry, [step], **parts)
            for step in (encoders.MiniMaxH3FL2VATextEncoderStep, encoders.MiniMaxH3Ref2VATextEncoderStep)
        )
        self.decoded = lru_cache(maxsize=1)(lambda sources: list(map(as_stock, sources)))

    def __call__(self, prompt: Prompt) -> Presented:
        decoded = self.decoded(prompt.conditions)
        if prompt.conditions[0].kind in ("first", "last"):
            state = self.keyframes(prompt=prompt.text, keyframes=[reference.image for reference in decoded])
        else:
            state = self.references(prompt=prompt.text, normalized_references=decoded)
        return self.presented(state.get("text_token_tags"))

    def presented(self, tags: torch.Tensor) -> Presented:
        """Collect what the last call of `encoder` passed to the text layers."""
        handed = self.text_layers.handed
        states, positions, rows = handed.inputs_embeds, handed.position_ids, handed.visual_pos_masks
        additions = tuple(addition.cpu() for addition in handed.deepstack_visual_embeds)
        return Presented(states.cpu(), tags, positions.cpu(), rows.cpu(), additions)


def as_stock(source: Source) -> Any:
    """Turn a source into a stock reference. The text encoder is told that there is sound, but never gets it."""
    sound = torch.empty(2, 0) if source.samples else None
    if source.kind == "audio":
        return references.MiniMaxH3AudioReference(sound)
    frames = condition_frames(source)
    if source.kind == "video":
        return references.MiniMaxH3VideoReference(frames, audio=sound)
    return references.MiniMaxH3ImageReference(Image.fromarray(frames[0]))
