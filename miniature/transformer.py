"""Pretrain the miniature's transformers with h3core's own trainers, then distil guidance into them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from diffusers import MiniMaxH3Transformer3DModel

from h3core.mini import world
from h3core.trainers import AudioVideoTrainer, Consult, NoisedSample, Objective

TEXT_DIM = 32
WORDS = ("bounces", "with", "a", "tone", "shape", *world.COLOURS, *world.SHAPES, *world.MOTIONS, *world.PITCHES)
GUIDANCE_SCALE = 3.0
Mix = dict[tuple[str, int], dict[str, Any]]  # a trainer for each task and number of frames
# Short clips teach the most for their cost; the long ones teach the distances.
T2VA: Mix = {
    ("t2va", 22): {"train_batch_size": 7, "loss_weight": 0.5},
    ("t2va", 39): {"train_batch_size": 3, "loss_weight": 0.3},
    ("t2va", 124): {"training_step_interval": 2, "loss_weight": 0.2},
}
KEYFRAMES = {"keyframes": {"first": 0.5, "last": 0.25, "both": 0.25}}
FL2VA: Mix = {
    ("fl2va", 22): {"train_batch_size": 2, "loss_weight": 0.2, **KEYFRAMES},
    ("fl2va", 39): {"training_step_interval": 2, "loss_weight": 0.1, **KEYFRAMES},
}
LONG: Mix = {
    ("t2va", 22): {"train_batch_size": 3, "loss_weight": 0.25},
    ("t2va", 39): {"train_batch_size": 2, "loss_weight": 0.2},
    ("t2va", 124): {"train_batch_size": 2, "loss_weight": 0.55},
    ("fl2va", 22): {"loss_weight": 0.1, **KEYFRAMES},
}
REF2VA: Mix = {
    ("ref2va", 22): {"train_batch_size": 5, "loss_weight": 0.5},
    ("ref2va", 39): {"train_batch_size": 2, "loss_weight": 0.3},
    ("ref2va", 124): {"training_step_interval": 3, "loss_weight": 0.2},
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


class DistillationTrainer(AudioVideoTrainer):
    """The target is the guided prediction of the transformer as it was when the run began."""

    @property
    def uses_blank(self) -> bool:
        return True

    @property
    def uses_base(self) -> bool:
        return True

    def objectives(self) -> list[Objective]:
        return [guided_target]


def guided_target(noised: NoisedSample, consult: Consult) -> NoisedSample:
    prompted, blank = (consult(noised, base=True, blank=blank) or () for blank in (False, True))
    video, audio = (u.lerp(p, GUIDANCE_SCALE)[0] for p, u in zip(prompted, blank, strict=True))
    return noised._replace(video=replace(noised.video, target=video), audio=replace(noised.audio, target=audio))


@dataclass(frozen=True)
class Stage:
    start: str | None  # the stage whose result it goes on from
    steps: int
    learning_rate: float
    mix: Mix
    trainer: dict[str, Any]


DISTIL = {"trainer_name": "miniature.transformer:DistillationTrainer"}
STAGES = {
    "pretrain": Stage(None, 2500, 3e-3, T2VA, {}),
    # The sound is learned long before the picture, so the picture now gets more of the weight.
    "refine": Stage("pretrain", 1800, 2e-3, T2VA | FL2VA, {"audio_loss_weight": 0.4}),
    "lengthen": Stage("refine", 1000, 1e-3, LONG, {"audio_loss_weight": 0.3}),
    "refine_ref": Stage("refine", 900, 2e-3, REF2VA, {"audio_loss_weight": 0.4}),
    "distil_ref": Stage("refine_ref", 150, 7e-4, REF2VA, DISTIL),
    "distil": Stage("lengthen", 300, 7e-4, LONG, {"audio_loss_weight": 0.3, **DISTIL}),
}


def result_of(work: Path, name: str) -> Path:
    return work / name / ("transformer_ref" if STAGES[name].mix is REF2VA else "transformer")


def config_of(work: Path, name: str) -> dict[str, Any]:
    stage = STAGES[name]
    common = {"trainer_name": "audio_video", "resolution": world.SIZE, "caption_dropout": 0.1}
    common |= {"guidance_loss_scale": 1, "health_samples": 0, **stage.trainer}
    return {
        "pretrained_model_name_or_path": work / "base",
        "transformer_path": stage.start and result_of(work, stage.start),
        "output_dir": work / name,
        "cache_dir": work / "cache",
        "seed": 10 * list(STAGES).index(name),
        "max_train_steps": stage.steps,
        "checkpointing_steps": 200,
        "gradient_checkpointing": False,
        "mixed_precision": "no",
        "lora": None,
        "optimizer": {
            "name": "miniature.muon:Muon",
            "learning_rate": stage.learning_rate,
            "weight_decay": 0.02,
            "lr_scheduler": "linear",
            "lr_warmup_steps": 50,
        },
        "trainers": [
            {
                **common,
                "name": f"{task}_{frames}",
                "task": task,
                "dataset_name": work / "clips" / f"{task}_{frames}.jsonl",
                "num_frames": frames,
                **share,
            }
            for (task, frames), share in stage.mix.items()
        ],
    }
