"""Pretrain the miniature's transformer with h3core's own trainers, then distil guidance into it."""

from __future__ import annotations

import copy
import json
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from diffusers import MiniMaxH3Transformer3DModel

from h3core import train
from h3core.data.captions import BLANK
from h3core.data.dataset import Sample
from h3core.files import write_text
from h3core.media.clip import Clip
from h3core.media.write import write_mp4
from h3core.mini import world
from h3core.trainers import AudioVideoTrainer, SharedModules, setting

TEXT_DIM = 32
WORDS = ("bounces", "with", "a", "tone", "shape", *world.COLOURS, *world.SHAPES, *world.MOTIONS, *world.PITCHES)
GUIDANCE_SCALE = 3.0
CLIPS = {22: 1200, 39: 600, 124: 250}  # by their frames
# Short clips teach the most for their cost; the long ones teach the distances.
SHARES: dict[int, dict[str, float]] = {
    22: {"train_batch_size": 7, "loss_weight": 0.5},
    39: {"train_batch_size": 3, "loss_weight": 0.3},
    124: {"training_step_interval": 2, "loss_weight": 0.2},
}


def write_untrained(folder: Path) -> None:
    torch.manual_seed(0)
    model = MiniMaxH3Transformer3DModel(
        num_layers=4,
        num_refiner_layers=1,
        hidden_size=192,
        ffn_dim=384,
        num_attention_heads=4,
        attention_head_dim=48,
        text_dim=TEXT_DIM,
        freq_dim=32,
        time_embed_hidden_dim=64,
        time_embed_dim=16,
        rope_freq_dim=6,
        rope_theta=100.0,
    )
    with torch.no_grad():
        model.time_embedder.linear_1.weight.mul_(8)  # times lie in [0, 1], where the sinusoids hardly move
        for layer in (model.proj_out, model.audio_proj_out, model.norm_out.linear):
            layer.weight.zero_()
            layer.bias.zero_()
        for block in model.transformer_blocks:
            block.adaln_proj.linear.weight.zero_()
            block.adaln_proj.linear.bias.zero_().view(3, 6, -1)[:, 2::3] = 0.5  # the gates start open
    model.save_pretrained(folder)


def partial_caption(scene: world.Scene, rng: random.Random) -> str:
    """Leaves things out, so that the model also takes short prompts and other lengths."""
    colour, motion, tone = (
        part if rng.random() < 0.5 else "" for part in (scene.colour, scene.motion, f"with a {scene.pitch} tone")
    )
    return " ".join(filter(None, ("a", colour, rng.choice([scene.shape, "shape"]), "bounces", motion, tone)))


def draw_datasets(folder: Path) -> None:
    for num_frames, count in CLIPS.items():
        rng, rows = random.Random(num_frames), []
        for index in range(count):
            scene, name = world.random_scene(rng), f"{num_frames}/{index:04d}.mp4"
            if not (folder / name).exists():
                clip = Clip(world.draw_frames(scene, num_frames), world.draw_sound(scene, num_frames))
                write_mp4(folder / name, clip, lossless=True)
            rows.append({"video": name, "caption": [*[scene.caption] * 5, partial_caption(scene, rng)]})
        write_text(folder / f"{num_frames}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


class DistillationTrainer(AudioVideoTrainer):
    """The target is the guided prediction of the transformer as it was when the run began."""

    @dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        guidance_scale: float = setting(GUIDANCE_SCALE, "The guidance that one pass is to give.", least=1)

    def init_shared_modules(self, shared_modules: SharedModules) -> None:
        super().init_shared_modules(shared_modules)
        shared_modules.load("teacher", lambda: copy.deepcopy(self.transformer).requires_grad_(False))

    def forward_step(self, batch: Sample, shared_modules: SharedModules) -> torch.Tensor:
        noised = self.add_noise(batch)
        with torch.no_grad():
            prompted, blank = (
                shared_modules.teacher(**self.pack(noised, text), return_dict=False)
                for text in (batch.text, shared_modules.text(BLANK))
            )
        video, audio = (u.lerp(p, self.cfg.guidance_scale)[0] for p, u in zip(prompted, blank, strict=True))
        noised = noised._replace(video=replace(noised.video, target=video), audio=replace(noised.audio, target=audio))
        return self.compute_loss(noised, *self.predict(noised))


def run(work: Path, name: str, start: str | None, steps: int, learning_rate: float, **trainer: Any) -> None:
    """Train in `work / name`, going on from the result of the run `start`."""
    data = {"trainer_name": "audio_video", "resolution": world.SIZE, "caption_dropout": 0.1, **trainer}
    config: dict[str, Any] = {
        "pretrained_model_name_or_path": work / "base",
        "transformer_path": start and work / start / "transformer",
        "output_dir": work / name,
        "cache_dir": work / "cache",
        "max_train_steps": steps,
        "checkpointing_steps": 200,
        "gradient_checkpointing": False,
        "mixed_precision": "no",
        "lora": None,
        "optimizer": {
            "name": "miniature.muon:Muon",
            "learning_rate": learning_rate,
            "weight_decay": 0.02,
            "lr_scheduler": "linear",
            "lr_warmup_steps": 50,
        },
        "trainers": [
            {
                **data,
                "name": f"frames_{frames}",
                "dataset_name": work / "clips" / f"{frames}.jsonl",
                "num_frames": frames,
                **share,
            }
            for frames, share in SHARES.items()
        ],
    }
    train(config)


def pretrain(work: Path) -> None:
    run(work, "pretrain", None, steps=3000, learning_rate=3e-3)


def refine(work: Path) -> None:
    """The sound is learned long before the picture, so the picture now gets more of the weight."""
    run(work, "refine", "pretrain", steps=1500, learning_rate=2e-3, audio_loss_weight=0.4, seed=10)


def distil(work: Path) -> None:
    trainer = "miniature.transformer:DistillationTrainer"
    run(work, "distil", "refine", steps=400, learning_rate=7e-4, trainer_name=trainer, seed=20)
