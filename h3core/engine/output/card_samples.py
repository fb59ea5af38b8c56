"""Choose the validation samples that a model card may show, and copy them beside it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from h3core.data.scan.captions import trigger_pattern
from h3core.engine.config import RunConfig
from h3core.files import copy_file, make_output_folder
from h3core.reporting.samples import SavedSample, read_samples

CARD_SAMPLES = "card-samples"  # a folder beside the card
MOST_SAMPLES = 4


def prompts_of(config: RunConfig) -> list[str]:
    prompts = (prompt for trainer in config.trainers for prompt in trainer.validation_prompts)
    return [prompt if isinstance(prompt, str) else prompt.prompt for prompt in prompts]


def has_any(prompt: str, words: list[str]) -> bool:
    """Whether a prompt has one of the trigger words. Without any, every prompt counts."""
    return not words or any(trigger_pattern(word).search(prompt) for word in words)


def shareable_samples(config: RunConfig, run_folder: Path, step: int) -> list[SavedSample]:
    """Choose a step's results for the validation prompts. Others show the user's own clips or captions."""
    words = [trainer.trigger_word for trainer in config.trainers if trainer.trigger_word]
    prompts = [prompt for prompt in prompts_of(config) if prompt not in prompts_on_training_data(config)]
    folders = (run_folder / "validation" / trainer.name / f"step-{step}" for trainer in config.trainers)
    samples = [sample for folder in folders for sample in read_samples(folder) if sample.video.is_file()]
    results = [s for s in samples if s.record.get("role") == "result" and not s.record.get("from_dataset")]
    results = [sample for sample in results if sample.record.get("prompt") in prompts]
    # Those with the trigger word come first, and each prompt before any second seed.
    seeds = list(dict.fromkeys(sample.record.get("seed") for sample in results))
    results.sort(key=lambda s: (not has_any(s.record["prompt"], words), seeds.index(s.record.get("seed"))))
    return results[:MOST_SAMPLES]


def prompts_on_training_data(config: RunConfig) -> set[str]:
    """Find the validation prompts that are given a file from a dataset's folder, which their samples would show."""
    names = [
        name for cfg in config.trainers for name in (cfg.dataset_name, cfg.holdout_dataset_name, *cfg.companion_dirs())
    ]
    folders = [Path(name).parent if Path(name).is_file() else Path(name) for name in names if name]
    prompts = (prompt for cfg in config.trainers for prompt in cfg.validation_prompts if not isinstance(prompt, str))
    return {own.prompt for own in prompts for file in own.files() if any(map(Path(file).is_relative_to, folders))}


def copy_samples(samples: Sequence[SavedSample], folder: Path) -> dict[str, str]:
    """Put the samples beside the card, in place of earlier ones. Return each one's prompt by its path."""
    for earlier in (folder / CARD_SAMPLES).glob("sample-*.mp4"):
        earlier.unlink()
    prompts = {}
    for index, sample in enumerate(samples):
        make_output_folder(folder / CARD_SAMPLES)
        copy_file(sample.video, folder / (name := f"{CARD_SAMPLES}/sample-{index:02d}.mp4"))
        prompts[name] = sample.record["prompt"]
    return prompts
