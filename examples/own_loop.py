"""`ConfigurableH3Transformer` without h3core's trainers: inside the stock pipeline, and in a plain PyTorch loop."""

from typing import Any

import torch
from diffusers import ModularPipeline

from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.flow import add_noise, shift_sigma
from h3core.mini import MINI_FOLDER
from h3core.packing import Text, audio_to_rows, pack, video_to_rows

CHUNKED = AttnConfig(mlp={"type": "chunked", "chunk_size": 128})


def in_the_stock_pipeline(model: ConfigurableH3Transformer) -> Any:
    pipeline = ModularPipeline.from_pretrained(str(MINI_FOLDER), workflow="t2va")
    pipeline.update_components(transformer=model)
    pipeline.load_components()
    with model.activate(CHUNKED):
        prompt, generator = "a red square bounces sideways with a low tone", torch.Generator().manual_seed(0)
        return pipeline(prompt=prompt, height=64, width=64, num_inference_steps=10, generator=generator)


def in_a_plain_loop(model: ConfigurableH3Transformer, state: Any, steps: int = 10) -> list[float]:
    """Fits the sample that the pipeline made, on one noise."""
    text, latents = Text(state.get("prompt_embeds")[0], state.get("text_token_tags")), state.get("latents")[0]
    generator, level, patch = torch.Generator().manual_seed(0), torch.tensor(0.5), model.config.patch_size
    video = add_noise(video_to_rows(latents, patch), shift_sigma(level, 12), generator)
    audio = add_noise(audio_to_rows(state.get("audio_latents")), shift_sigma(level, 3), generator)
    inputs = pack(
        text,
        video.rows,
        audio.rows,
        latent_shape=latents.shape[1:],
        patch_size=patch,
        video_time=video.time,
        audio_time=audio.time,
        device=model.device,
    )
    model.set_keep("attention")
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for _ in range(steps):
        with model.activate(CHUNKED):  # around the backward pass too
            output = model(**inputs)
            loss = video.error(output.sample) + audio.error(output.audio_sample)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def load() -> ConfigurableH3Transformer:
    model: ConfigurableH3Transformer = ConfigurableH3Transformer.from_pretrained(
        MINI_FOLDER, subfolder="transformer", dtype=torch.float32
    )
    return model


if __name__ == "__main__":
    transformer = load()
    print("Losses:", *(f"{loss:.3f}" for loss in in_a_plain_loop(transformer, in_the_stock_pipeline(transformer))))
