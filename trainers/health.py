"""The health report's figures: the same samples, noise and levels at every validation, beside the base model's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING

import torch

from h3core.files import digest, make_output_folder
from h3core.reporting.report import LEAST_GAP, gap_warning
from h3core.trainers.objectives import NoisedSample, Prediction
from h3core.weights.shards import read_tensors, write_tensors

if TYPE_CHECKING:
    from h3core.trainers.audio_video import AudioVideoTrainer

BANDS = {"low": 0.2, "mid": 0.5, "high": 0.8}  # base noise levels
TRAINING_SAMPLES = 4
BASELINE_VERSION = "1"
STREAMS = ("video", "audio")

Tensors = dict[str, torch.Tensor]


class Health:
    def __init__(self, trainer: AudioVideoTrainer) -> None:
        self.trainer, self.held_out = trainer, bool(len(trainer.test_dataset))
        self.dataset = trainer.test_dataset if self.held_out else trainer.load_dataset()
        size, count = len(self.dataset), trainer.cfg.health_samples
        count = min(size, (size if self.held_out else TRAINING_SAMPLES) if count is None else count)
        self.picks = [index * size // count for index in range(count)]
        self.baseline: Tensors | None = None

    def measure(self) -> dict[str, float]:
        if not self.picks:
            return {}
        trainer, losses, now = self.trainer, defaultdict(list), Tensors()
        label = "held_out" if self.held_out else "training_data"
        for index, (band, noised) in enumerate(self.probes()):
            prompted, blank = self.predictions(noised, base=False)
            now |= traces(index, noised, prompted, blank)
            scale, blanks = (trainer.cfg.guidance_loss_scale, blank) if blank else (1.0, (None, None))
            for stream, prediction, unprompted in zip((noised.video, noised.audio), prompted, blanks, strict=True):
                if stream.weight or (stream is noised.audio and noised.sample.has_audio):
                    error = replace(stream, guidance=scale, blank=unprompted).error(prediction).item()
                    for name in (stream.name, f"{stream.name}_{band}"):
                        losses[f"{label}_{name}"].append(error)
        self.baseline = self.baseline or self.find_baseline(now)
        figures = {name: fmean(errors) for name, errors in sorted(losses.items())} | compare(now, self.baseline)
        if figures.get("guidance_gap", 1.0) < LEAST_GAP:
            trainer.logger.warning("%s", gap_warning(trainer.name, trainer.global_step, figures["guidance_gap"]))
        return figures

    def probes(self) -> Iterator[tuple[str, NoisedSample]]:
        for index in self.picks:
            sample = self.dataset[index]
            for turn, (band, level) in enumerate(BANDS.items()):
                yield band, self.trainer.add_noise(replace(sample, seed=index * len(BANDS) + turn), level)

    def predictions(self, noised: NoisedSample, base: bool) -> tuple[Prediction, Prediction | None]:
        prompted = self.trainer.consult(noised, base=base)
        assert prompted
        return prompted, self.trainer.consult(noised, base=base, blank=True) if noised.sample.blank else None

    def find_baseline(self, now: Tensors) -> Tensors:
        """A full fine-tune keeps no base, so what it measured at step 0 is stored for a resumed run."""
        trainer, cfg = self.trainer, self.trainer.cfg
        if trainer.base is not None:
            probes = enumerate(noised for _, noised in self.probes())
            return {k: v for i, n in probes for k, v in traces(i, n, *self.predictions(n, base=True)).items()}
        path = trainer.output_dir / "validation" / trainer.name / "baseline.safetensors"
        rows = self.dataset.table.select_columns(["video", "audio", "variants"])[self.picks]
        about = {"format_version": BASELINE_VERSION, "probes": digest(rows, repr(cfg.noise), repr(cfg.still_noise))}
        if trainer.global_step == 0:
            if trainer.accelerator.is_main_process:
                make_output_folder(path.parent)
                write_tensors(path, now, about)
            return now
        stored, metadata = read_tensors(path) if path.exists() else ({}, {})
        if about.items() <= metadata.items():
            return stored
        trainer.logger.info("The samples have changed since step 0, so they cannot be compared with the base model.")
        return {}


def traces(index: int, noised: NoisedSample, prompted: Prediction, blank: Prediction | None) -> Tensors:
    """What is compared of one probe: the audio prediction, and each stream's mean squared guidance gap."""
    found = {f"audio/{index}": prompted[1].float().cpu()}
    for name, first, second in zip(STREAMS, prompted, blank or (), strict=False):
        if name == "audio" or noised.sample.has_video:
            found[f"{name}_gap/{index}"] = (first.float() - second.float()).square().mean().cpu()
    return found


def compare(now: Tensors, base: Tensors) -> dict[str, float]:
    def total(values: Tensors, kind: str) -> float:
        return sum(value.sum().item() for name, value in values.items() if name.startswith(f"{kind}/"))

    sounds = [name for name in base if name.startswith("audio/")]
    moved = {name: (now[name] - base[name]).square() for name in sounds}
    ratios = {
        "guidance_gap": (total(now, "video_gap"), total(base, "video_gap")),
        "audio_guidance_gap": (total(now, "audio_gap"), total(base, "audio_gap")),
        "audio_drift": (total(moved, "audio"), total({name: base[name].square() for name in sounds}, "audio")),
    }
    return {name: math.sqrt(part / whole) for name, (part, whole) in ratios.items() if whole}
