"""Choose the validation samples that a model card may show, and copy them beside it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from h3core.data.scan.prompts import prompt_texts
from h3core.data.triggers import words_in
from h3core.engine.config import RunConfig
from h3core.files import copy_file, make_output_folder
from h3core.reporting.samples import SavedSample, read_samples

CARD_SAMPLES = "card-samples"  # a folder beside the card
MOST_SAMPLES = 4


def prompts_of(config: RunConfig) -> list[str]:
    return [text for trainer in config.trainers for text in trainer.validation_texts()]


def has_any(prompt: str, words: list[str]) -> bool:
    """Whether a prompt has one of the trigger words. Without any, every prompt counts."""
    return not words or bool(words_in(prompt, words))


def shareable_samples(config: RunConfig, run_folder: Path, step: int) -> list[SavedSample]:
    """Choose a step's results for the validation prompts. Others show the user's own clips or captions."""
    words = [word for trainer in config.trainers for word in trainer.trigger_words()]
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
    texts = set()
    for cfg in config.trainers:
        with_files = (prompt for prompt in cfg.validation_prompts if not isinstance(prompt, str))
        private = [own for own in with_files for file in own.files() if any(map(Path(file).is_relative_to, folders))]
        texts.update(prompt_texts(private, cfg.trigger_words()))
    return texts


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
