"""The untrained parts of a small checkpoint in the released layout. The tests build their random one from these too."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from diffusers import MiniMaxH3Scheduler
from tokenizers.pre_tokenizers import ByteLevel

from h3core.files import write_json

SPECIAL = ("<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<d>", "</d>")
COMPONENTS = {
    "text_encoder": ("transformers", "Qwen3VLForConditionalGeneration"),
    "tokenizer": ("transformers", "Qwen2Tokenizer"),
    "processor": ("transformers", "Qwen3VLProcessor"),
    "vae": ("diffusers", "AutoencoderKLMiniMaxH3"),
    "audio_vae": ("diffusers", "AutoencoderKLMiniMaxH3Audio"),
    "scheduler": ("diffusers", "MiniMaxH3Scheduler"),
    "audio_scheduler": ("diffusers", "MiniMaxH3Scheduler"),
    "transformer": ("diffusers", "MiniMaxH3Transformer3DModel"),
    "transformer_ref": ("diffusers", "MiniMaxH3Transformer3DModel"),
}


def new_tokenizer(words: Iterable[str]) -> Any:
    """Each of `words` is one token after a space; any other text falls back to bytes."""
    base = transformers.Qwen2Tokenizer(vocab={token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))})
    text = ["".join(f" {word}" for word in words)]
    return base.train_new_from_iterator(
        text, vocab_size=1000, new_special_tokens=list(SPECIAL[1:]), show_progress=False
    )


def new_text_encoder(tokenizer: Any, width: int) -> Any:
    """Random and frozen. It has 51 layers because H3 reads hidden state 50."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = {"vocab_size": len(tokenizer), "hidden_size": width, "intermediate_size": 8, "num_hidden_layers": 51}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": width}
    _, start, end, image, video = tokenizer.convert_tokens_to_ids(list(SPECIAL[:5]))
    config = transformers.Qwen3VLConfig(
        text_config={**text, "rope_parameters": rope},
        vision_config={**vision, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
        tie_word_embeddings=True,
    )
    encoder = transformers.Qwen3VLForConditionalGeneration(config)
    torch.nn.init.normal_(encoder.get_input_embeddings().weight)  # so that a word outweighs what the layers add
    return encoder


def write_scaffold(folder: Path, words: Iterable[str], text_dim: int) -> None:
    """Everything but the VAEs and the transformers."""
    torch.manual_seed(0)
    tokenizer = new_tokenizer(words)
    size = {"patch_size": 16, "size": {"shortest_edge": 32**2, "longest_edge": 128**2}}
    processor = transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**size),
        tokenizer=tokenizer,
        video_processor=transformers.Qwen3VLVideoProcessor(**size),
    )
    parts = {"tokenizer": tokenizer, "processor": processor, "text_encoder": new_text_encoder(tokenizer, text_dim)}
    parts |= {"scheduler": MiniMaxH3Scheduler(shift=12.0), "audio_scheduler": MiniMaxH3Scheduler(shift=3.0)}
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    index: dict[str, Any] = {"_class_name": "MiniMaxH3ModularPipeline", "_blocks_class_name": "MiniMaxH3Blocks"}
    index |= {"canvas_short_edge": 64, "canvas_max_pixels": 64 * 64, "reference_image_short_edge": 64}
    for name, hint in COMPONENTS.items():
        index[name] = [*hint, {"type_hint": hint, "pretrained_model_name_or_path": None, "subfolder": name}]
    write_json(folder / "modular_model_index.json", index)
