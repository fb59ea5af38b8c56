"""A random checkpoint of stock classes, and small helpers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio, MiniMaxH3Transformer3DModel, ModularPipeline

from h3core import load_config
from h3core.engine.output.export import load_export
from h3core.engine.stages import loading
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import ScannedData, encode_data, scan_data
from h3core.media.clip import Clip
from h3core.media.write import write_mp4
from h3core.mini import world
from h3core.packing import Text, pack
from miniature.scaffold import write_scaffold

ROOT = Path(__file__).parent.parent
CHILDREN = ROOT / "tests" / "children"  # for the PYTHONPATH of the processes that tests start
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")

# Small and unequal, so that a swapped dimension fails. The width is above a patch's 96, so that it can learn.
TRANSFORMER = {
    **{"num_layers": 2, "num_refiner_layers": 1, "hidden_size": 128, "ffn_dim": 176, "text_dim": 40},
    **{"num_attention_heads": 3, "attention_head_dim": 48, "rope_freq_dim": 6},
    **{"freq_dim": 32, "time_embed_hidden_dim": 56, "time_embed_dim": 44},
}


def write_random_checkpoint(folder):
    write_scaffold(folder, ["red", "circle", "bounces"], TRANSFORMER["text_dim"])
    torch.manual_seed(1)
    AutoencoderKLMiniMaxH3(
        block_out_channels=(8, 8, 8),
        layers_per_block=0,
        spatial_downsample_factors=(4, 2, 2),
        temporal_downsample_factors=(2, 2, 1),
        norm_num_groups=2,
        decoder_num_layers=1,
        decoder_num_attention_heads=2,
        decoder_attention_head_dim=8,
        latents_mean=torch.linspace(-0.2, 0.3, 24).tolist(),
        latents_std=torch.linspace(0.8, 1.3, 24).tolist(),
    ).save_pretrained(folder / "vae")
    AutoencoderKLMiniMaxH3Audio(
        encoder_dim=2,
        encoder_rates=(8, 10, 10),
        latent_dim=32,
        num_attention_heads=1,
        decoder_dim=16,
        decoder_rates=(10, 10, 8),
        decoder_kernel_sizes=(20, 20, 16),
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        latents_mean=torch.linspace(0.1, -0.1, 32).tolist(),
        latents_std=torch.linspace(0.3, 0.5, 32).tolist(),
    ).save_pretrained(folder / "audio_vae")
    for partition in ("transformer", "transformer_ref"):
        MiniMaxH3Transformer3DModel(**TRANSFORMER).save_pretrained(folder / partition, max_shard_size="1MB")


def stock_pipeline(checkpoint, workflow="t2va"):
    pipeline = ModularPipeline.from_pretrained(str(checkpoint), workflow=workflow)
    pipeline.load_components(dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def assemble(config, export=None, encode=True, **options):
    blueprint = make_blueprint(load_config(config), **options)
    encoded = encode_data(scan_data(blueprint) if encode else ScannedData(blueprint, [], []))
    assembly = loading.assemble(loading.load_model(blueprint), encoded)
    if export:
        load_export(assembly, export)
    return assembly


def record_calls(transformer):
    calls = []

    def note(_, __, kwargs):
        calls.append({name: value.clone() for name, value in kwargs.items() if torch.is_tensor(value)})

    transformer.register_forward_pre_hook(note, with_kwargs=True)
    return calls


def draw_clip(path, caption="a red circle", num_frames=22, sound=True, **scene):
    scene = world.Scene(**{"colour": "red", "shape": "circle", "motion": "sideways", "pitch": "low"} | scene)
    write_mp4(path, Clip(world.draw_frames(scene, num_frames), world.draw_sound(scene, num_frames) if sound else None))
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path


def random_inputs(config=TRANSFORMER, frames=3, text_rows=5, seed=0, dtype=torch.float32, device="cpu", sides=(4, 6)):
    """Forward arguments for 5 text, 14 audio and by default 6 x `frames` video rows; two text rows count as video."""
    generator = torch.Generator().manual_seed(seed)
    embeds, video, audio = (
        torch.randn(shape, generator=generator, dtype=dtype)
        for shape in ((text_rows, config["text_dim"]), (sides[0] * sides[1] // 4 * frames, 96), (14, 32))
    )
    tags = torch.ones(text_rows, dtype=torch.long)
    tags[1:3] = 0
    shapes = {"latent_shape": (frames, *sides), "patch_size": (1, 2, 2)}
    return pack(
        Text(embeds, tags), video, audio, **shapes, video_time=0.2, audio_time=0.55, device=torch.device(device)
    )


def stock_only(inputs):
    return {name: value for name, value in inputs.items() if name != "layout"}


def read_metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def run_python(*arguments, cwd=ROOT, env=None):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(CHILDREN)])} | (env or {})
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=environment, capture_output=True, text=True
    )
