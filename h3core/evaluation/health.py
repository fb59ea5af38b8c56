"""The health report's metrics: the same samples, noise and levels at every validation, beside the base model's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch

from h3core.custom_modules.lora.switching import FROZEN_PREFIX
from h3core.custom_modules.parallel.agreement import divide
from h3core.device import own_randomness
from h3core.errors import CheckpointError
from h3core.evaluation.damage import LOSS_RATIO, Protection, damage_warnings
from h3core.evaluation.leak import leak_traces, prompt_leak
from h3core.files import digest, make_output_folder
from h3core.reporting.console import progress
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.components import Example, Prediction
from h3core.trainers.components.stages import of_stage
from h3core.weights.shards import read_tensors, write_tensors

BANDS = {"low": 0.2, "mid": 0.5, "high": 0.8}  # base noise levels
TRAINING_SAMPLES, HELD_OUT_SAMPLES = 4, 16  # the most that are measured by default
BASELINE_VERSION = "1"
STREAMS = ("video", "audio")

Tensors = dict[str, torch.Tensor]


def health_sample_count(configured: int | None, held_out: int, trained: int) -> int:
    """How many samples the report measures: of the held-out ones if there are any, and else of those trained on."""
    default = HELD_OUT_SAMPLES if held_out else TRAINING_SAMPLES
    return min(held_out or trained, default if configured is None else configured)


@contextmanager
def counting_passes(transformer: torch.nn.Module, title: str, total: int) -> Iterator[None]:
    """Show a progress bar that moves with each of the transformer's forward passes."""
    with progress(title, total, transient=True) as bar:

        def count(*_: object) -> None:
            bar.update()

        with transformer.register_forward_hook(count):
            yield


def without_validation_adapters(trainer: BasicTrainer) -> AbstractContextManager[None]:
    """Open a scope in which the frozen adapters that are only for validation, such as a few-step LoRA, are off."""
    config = trainer.transformer.attn_config
    frozen = {name for name in config.adapters or () if name.startswith(FROZEN_PREFIX)}
    off = frozen and frozen - set(trainer.active_in["training"].adapters or ())
    if not off:
        return nullcontext()
    kept = tuple(name for name in config.adapters or () if name not in off)
    return trainer.transformer.activate(replace(config, adapters=kept))


class Reading(NamedTuple):
    """What is measured on one sample at one noise band."""

    band: str
    errors: dict[str, float]
    traces: Tensors


class Health:
    """Measures a trainer's model on its held-out samples, or else on a few training samples."""

    def __init__(self, trainer: BasicTrainer, leak_prompts: Sequence[str], protection: Protection) -> None:
        self.leak_prompts, self.protection = leak_prompts, protection
        self.trainer, self.held_out = trainer, bool(len(trainer.test_dataset))
        self.dataset = trainer.test_dataset if self.held_out else trainer.load_dataset()
        size = len(self.dataset)
        count = health_sample_count(trainer.cfg.health_samples, len(trainer.test_dataset), size)
        self.picks = [index * size // count for index in range(count)]
        self.baseline: Tensors | None = None

    @property
    def label(self) -> str:
        """How the names of the losses start."""
        return "held_out" if self.held_out else "training_data"

    def probes_digest(self) -> str:
        """Hash all that decides the samples and the noise that are measured."""
        rows = self.dataset.table.select_columns(["video", "audio", "variants"])[self.picks]
        return digest(rows, *(repr(getattr(self.trainer.cfg, key, None)) for key in ("noise", "still_noise")))

    def measure(self) -> dict[str, float]:
        """Measure the losses by noise band, and how guidance, sound and other prompts have moved from the base's."""
        if not self.picks:
            return {}
        losses, now = defaultdict(list), Tensors()
        with without_validation_adapters(self.trainer):
            for reading in self.read_probes("Measuring health", base=False):
                now |= reading.traces
                for name, error in reading.errors.items():
                    losses[f"{self.label}_{name}"].append(error)
                    losses[f"{self.label}_{name}_{reading.band}"].append(error)
            now |= self.read_leak(base=False)
            self.baseline = self.baseline or self.find_baseline(now)
        metrics = {name: fmean(errors) for name, errors in sorted(losses.items())}
        metrics |= compare(now, self.baseline) | prompt_leak(now, self.baseline)
        for warning in damage_warnings(self.trainer.log_name, self.trainer.global_step, metrics, self.protection):
            self.trainer.logger.warning("%s", warning)
        return metrics

    def read_probes(self, title: str, base: bool) -> list[Reading]:
        """Predict each sample at each noise band. The replicas divide the work, and all get the results."""
        trainer, probes = self.trainer, range(len(self.picks) * len(BANDS))

        def read(index: int) -> Reading:
            place, turn = divmod(index, len(BANDS))
            band, level = list(BANDS.items())[turn]
            sample = replace(self.dataset[self.picks[place]], seed=self.picks[place] * len(BANDS) + turn)
            noised = trainer.add_noise(sample, level)
            with own_randomness(trainer.accelerator.device, index):  # so that each validation draws the same
                for component in of_stage(trainer.all_components(), "condition"):
                    noised = component(noised, trainer.consult)
            prompted = trainer.consult(noised, base=base)
            blank = trainer.consult(noised, base=base, blank=True) if noised.sample.blank else None
            errors = self.errors(noised, prompted, blank)
            trained = zip(STREAMS, (noised.video, noised.audio), strict=True)
            losses = {f"{name}_loss/{index}": torch.tensor(errors[own.name]) for name, own in trained if own.weight}
            return Reading(band, errors, traces(index, noised, prompted, blank) | losses)

        passes = len(trainer.processes.share_of(probes)) * (2 if trainer.uses_blank else 1)
        with counting_passes(trainer.transformer, title, passes):
            return divide(trainer.processes, probes, read)

    def read_leak(self, base: bool) -> Tensors:
        """Predict each prompt without the concept, at the size of the first sample that has a picture."""
        if not self.leak_prompts:
            return {}
        has_video = self.dataset.table.data.column("has_video").to_pylist()
        sample = self.dataset[next((pick for pick in self.picks if has_video[pick]), self.picks[0])]
        with_gap = base or self.trainer.global_step == 0  # only a baseline needs it
        read = partial(leak_traces, self.trainer, sample, base=base, with_gap=with_gap)
        readings = divide(self.trainer.processes, self.leak_prompts, read)
        return {name: trace for reading in readings for name, trace in reading.items()}

    def errors(self, noised: Example, prompted: Prediction, blank: Prediction | None) -> dict[str, float]:
        """Each stream's loss with the built-in guidance taken out. Sound is measured even where it is not trained."""
        scale = self.trainer.built_in_guidance if blank else 1.0
        errors = {}
        streams = (noised.video, noised.audio)
        for stream, prediction, unprompted in zip(streams, prompted, blank or (None, None), strict=True):
            if stream.weight or (stream is noised.audio and noised.sample.has_audio and not stream.is_final):
                errors[stream.name] = replace(stream, guidance=scale, blank=unprompted).error(prediction).item()
        return errors

    def find_baseline(self, now: Tensors) -> Tensors:
        """Find the base's traces. A full fine-tune keeps no base, so what it measured at step 0 is stored."""
        trainer = self.trainer
        if trainer.base is not None:
            if trainer.global_step == 0 and trainer.base.equals_model():
                return now
            readings = self.read_probes("Measuring the base", base=True)
            baseline = {name: trace for reading in readings for name, trace in reading.traces.items()}
            return baseline | self.read_leak(base=True)
        path = trainer.gallery.folder / trainer.name / "baseline.safetensors"
        about = {"format_version": BASELINE_VERSION, "probes": self.probes_digest()}
        if trainer.global_step == 0:
            if trainer.accelerator.is_main_process:
                make_output_folder(path.parent)
                write_tensors(path, now, about)
            return now
        try:
            stored, metadata = read_tensors(path)
        except CheckpointError as error:
            trainer.logger.warning("%s The health report goes on without the base model.", error)
            return {}
        if about.items() <= metadata.items():
            return stored
        trainer.logger.info("The samples have changed since step 0, so they cannot be compared with the base model.")
        return {}


def traces(index: int, noised: Example, prompted: Prediction, blank: Prediction | None) -> Tensors:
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
    metrics = {name: math.sqrt(part / whole) for name, (part, whole) in ratios.items() if whole}
    losses = [total(now, kind) / total(base, kind) for kind in ("video_loss", "audio_loss") if total(base, kind)]
    return metrics | ({LOSS_RATIO: torch.tensor(losses).max().item()} if losses else {})  # torch's max keeps a NaN
