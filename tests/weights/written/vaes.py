"""Write the miniature's two VAEs, and a random video VAE with residual blocks, as ComfyUI's files."""

import json
import re

import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio
from safetensors.torch import save_file

from tests.weights.written.layout import lay_out
from tests.weights.written.random_models import random_model
from tests.weights.written.storage import as_floats, as_int8

STATISTICS = ("latents_mean", "latents_std")
RENAMES = [
    (r"\.down_blocks\.", ".down."),
    (r"\.resnets\.", ".block."),
    (r"\.downsamplers\.0\.", ".downsample."),
    ("conv_shortcut", "nin_shortcut"),
    ("proj_in", "x_embedder"),
    (r"to_out\.0", "to_out"),
    (r"to_[qkv]\b", "to_qkv"),
    (r"net\.0\.proj", "w1"),
    (r"net\.2", "w2"),
]
WITH_RESIDUAL_BLOCKS = {
    **{"block_out_channels": (4, 8, 12), "layers_per_block": 2, "norm_num_groups": 2},
    **{"spatial_downsample_factors": (4, 2, 2), "temporal_downsample_factors": (2, 2, 1)},
    **{"decoder_num_layers": 1, "decoder_num_attention_heads": 2, "decoder_attention_head_dim": 16},
    **{"latents_mean": torch.linspace(-0.3, 0.2, 24).tolist(), "latents_std": torch.linspace(0.7, 1.2, 24).tolist()},
}


def video_vae_file(vae, dtype, group=None):
    """The file's tensors, and the weights that they stand for. With `group`, the decoder's blocks are int8."""

    def store(key, tensor):
        if group and re.fullmatch(r"decoder\.transformer_blocks\..*\.(to_qkv|to_out|w1|w2)\.weight", key):
            return as_int8(tensor, group)
        return as_floats(tensor, dtype)

    tensors, weights = lay_out(vae.state_dict(), RENAMES, store, vae.config.decoder_attention_head_dim)
    tensors["decoder.mask_token"] = torch.randn_like(tensors["decoder.register_tokens"][:, :1])
    return tensors | {key: torch.tensor(vae.config[key], dtype=dtype) for key in STATISTICS}, weights


def write_video_vaes(folder, checkpoint):
    """Write every form of the checkpoint's VAE, and the random one. Returns the inputs, and each file's outputs."""
    plain = AutoencoderKLMiniMaxH3.from_pretrained(checkpoint / "vae", dtype=torch.float32)
    residual = random_model(AutoencoderKLMiniMaxH3, **WITH_RESIDUAL_BLOCKS)
    residual.to_json_file(folder / "video_vae_resnets.json")
    files = {
        "video_vae_fp16": (plain, *video_vae_file(plain, torch.float16)),
        "video_vae_int8_convrot": (plain, *video_vae_file(plain, torch.float32, group=256)),
        "video_vae_int8_convrot_fp16": (plain, *video_vae_file(plain, torch.float16, group=256)),
        "video_vae_resnets": (residual, *video_vae_file(residual, torch.float16)),
    }
    inputs, expected = {"pixels": torch.randn(1, 3, 22, 32, 48), "video_latents": torch.randn(1, 24, 7, 2, 3)}, {}
    for name, (vae, tensors, weights) in files.items():
        about = {f"vae_{key}": vae.config[key] for key in ("clip_length", "token_drop")}
        about |= {key: vae.config[key] for key in STATISTICS}
        save_file(tensors, folder / f"{name}.safetensors", {"minimax_h3_video_vae": json.dumps(about)})
        vae.load_state_dict(weights)
        expected[f"{name}.mean"] = vae.encode(inputs["pixels"]).latent_dist.mean
        expected[f"{name}.decoded"] = vae.decode(inputs["video_latents"]).sample
    return inputs, expected


def write_audio_vae(folder, checkpoint):
    """Write the checkpoint's audio VAE with its weight norms folded. Returns the inputs and its outputs."""
    vae = AutoencoderKLMiniMaxH3Audio.from_pretrained(checkpoint / "audio_vae", dtype=torch.float32)
    tensors = dict(vae.state_dict())
    for name in [name.removesuffix("_v") for name in tensors if name.endswith(".weight_v")]:
        direction, length = tensors.pop(f"{name}_v"), tensors.pop(f"{name}_g")
        tensors[name] = length * direction / direction.norm(dim=(1, 2), keepdim=True)
    about = {key: vae.config[key] for key in STATISTICS}
    tensors |= {key: torch.tensor(values) for key, values in about.items()}
    save_file(tensors, folder / "audio_vae_fp32.safetensors", {"minimax_h3_audio_vae": json.dumps(about)})
    inputs = {"waveform": 0.3 * torch.randn(2, 1, 4800), "audio_latents": torch.randn(2, 32, 6)}
    return inputs, {
        "audio_vae_fp32.mean": vae.encode(inputs["waveform"]).latent_dist.mode(),
        "audio_vae_fp32.decoded": vae.decode(inputs["audio_latents"]).sample,
    }
