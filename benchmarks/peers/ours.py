"""h3core's step: the `audio_video` trainer's own, set up by the stages of a run and under the planner's plan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from accelerate import Accelerator

from benchmarks.peers.contender import Contender
from benchmarks.peers.inputs import LEVEL, Inputs
from benchmarks.peers.lora import share_lora
from h3core import load_config
from h3core.data.cache.columns import to_cells
from h3core.data.dataset import Sample
from h3core.engine.preflight import final_plan, preflight
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import encode_data
from h3core.engine.stages.loading import assemble, load_model
from h3core.files import write_json
from h3core.trainers import AudioVideoTrainer, SharedModules


class OnOneSample(AudioVideoTrainer):
    """Trains on one sample that is in memory, as the other trainers do here."""

    sample: Sample
    uses_blank = False  # the sample comes with the blank prompt, so no text encoder is needed

    def init_train_dataloader(self, shared_modules: SharedModules) -> Iterable[Any]:
        return [[self.sample]]


def write_run(inputs: Inputs, folder: Path) -> dict[str, Any]:
    """Write the model's config, and the dataset whose size the planner reads. Return the run's config."""
    job = inputs.job
    write_json(folder / "model" / "transformer" / "config.json", job.model)
    tensors = {"vae_latent": inputs.video, "audio_latent": inputs.audio, "text_embedding": inputs.text.embeds}
    row = {key: cell for name, tensor in tensors.items() for key, cell in to_cells(name, tensor).items()}
    pq.write_table(pa.Table.from_pylist([row]), folder / "latents.parquet")
    trainer = {
        "trainer_name": f"{__name__}:{OnOneSample.__name__}",
        "dataset_name": folder / "latents.parquet",
        "resolution": job.clip[1:],
        "num_frames": job.clip[0],
        "attn_config": {"mlp": "chunked"},  # as in the recipes
        "noise": {"range": [LEVEL, LEVEL]},
        "health_samples": 0,
    }
    return {
        "pretrained_model_name_or_path": folder / "model",
        "output_dir": folder / "run",
        "cache_dir": folder / "cache",
        "mixed_precision": "bf16" if job.dtype == torch.bfloat16 else "no",
        "lora": {"rank": job.rank},
        "trainers": [trainer],
    }


def build(inputs: Inputs, folder: Path, overrides: Sequence[str]) -> Contender:
    run = load_config(write_run(inputs, folder), overrides)
    blueprint = make_blueprint(run, Accelerator(cpu=inputs.job.device.type == "cpu"))
    encoded = encode_data(preflight(blueprint))
    assemble(load_model(blueprint, final_plan(encoded), inputs.source), encoded)
    model, (runner,) = blueprint.transformer, blueprint.runners
    share_lora(model)
    trainer = runner.trainer
    assert isinstance(trainer, OnOneSample)
    trainer.sample = Sample(
        "random latents",
        "a caption",
        inputs.video,
        inputs.audio,
        inputs.text,
        has_audio=True,
        seed=0,
        blank=inputs.blank,
    )
    runner.open_data(steps_taken=0, samples_seen=0)

    def step() -> torch.Tensor:
        with model.activate(trainer.active_in["training"]):
            (outcome,) = trainer.next_train_step(1)
        return outcome.figures["loss"]

    return Contender(model, step)
