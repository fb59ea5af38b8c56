"""Run some of the stock pipeline's blocks, at any length and with only the components that they use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from diffusers import MiniMaxH3ModularPipeline
from diffusers.modular_pipelines import SequentialPipelineBlocks

from h3core.geometry import Geometry


class AnyLengthPipeline(MiniMaxH3ModularPipeline):
    """The stock pipeline takes 5 to 15 seconds only, and asks the VAEs for dimensions that a config already gives."""

    geometry = Geometry()
    min_duration = 0.0
    max_duration = math.inf
    vae_spatial_compression_ratio = property(lambda self: self.geometry.spatial_ratio)
    vae_latent_channels = property(lambda self: self.geometry.video_channels)
    vae_frames_per_chunk = property(lambda self: self.geometry.frames_per_chunk)
    vae_latents_per_chunk = property(lambda self: self.geometry.latents_per_chunk)
    audio_latent_channels = property(lambda self: self.geometry.audio_channels)


def assemble(geometry: Geometry, steps: Sequence[type], **components: Any) -> Any:
    pipeline = AnyLengthPipeline(
        blocks=SequentialPipelineBlocks.from_blocks_dict({step.__name__: step() for step in steps})
    )
    pipeline.geometry = geometry
    pipeline.update_components(**components)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
