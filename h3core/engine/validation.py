"""Run the trainers' validations without disturbing the training."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from h3core.custom_modules.parallel.agreement import FailedElsewhere, OutOfStep, agreeing
from h3core.data.items import decode
from h3core.device import own_randomness, release_memory
from h3core.media.store import StoredClips
from h3core.sampling import Latents
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.frozen_base import TornWeights

logger = logging.getLogger(__name__)

GRID_CLIPS = 8


@contextmanager
def evaluating(trainer: BasicTrainer) -> Iterator[None]:
    """Switch to validation. Afterwards each module has its earlier mode, so a frozen teacher stays without dropout."""
    modules = (trainer, trainer.transformer)
    modes = {part: part.training for module in modules for part in module.modules()}
    try:
        for module in modules:
            module.eval()
        with trainer.transformer.activate(trainer.active_in["validation"]):
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextmanager
def reporting_failure(trainer: BasicTrainer, step: int) -> Iterator[None]:
    try:
        yield
    except (OutOfStep, TornWeights):
        raise
    except FailedElsewhere as error:
        logger.error(
            "The validation of trainer '%s' failed at step %d in %s. Training goes on.", trainer.name, step, error
        )
    except Exception:
        logger.exception("The validation of trainer '%s' failed at step %d. Training goes on.", trainer.name, step)


def validate(trainers: Sequence[BasicTrainer], step: int, final: bool) -> None:
    for trainer in trainers:
        with reporting_failure(trainer, step), evaluating(trainer), agreeing(trainer.processes, trainer.transformer):
            trainer.do_validation(step, final=final)
        if trainer.accelerator.device.type != "cpu":
            release_memory()


def show_training_clips(trainer: BasicTrainer) -> None:
    """Show a grid of the data as the encoders got it. If the footage is missing, the VAEs decode it."""
    items, shared = trainer.survey.train if trainer.cfg.media != "prompts" else [], trainer.shared_modules
    picks = range(0, len(items), max(1, len(items) // GRID_CLIPS))[:GRID_CLIPS]
    folder, titles = trainer.gallery.folder / trainer.name, []
    with StoredClips(folder) as clips:
        for index in picks:
            item = items[index]
            if item.row is None and Path(item.path).is_file():
                clips.extend([decode(item, shared.geometry)])
            elif trainer.validates or all(map(shared.model.has_local_weights, ("vae", "audio_vae"))):
                sample = trainer.load_dataset()[index]
                with own_randomness(shared.device):
                    clips.extend([shared.decode(Latents(sample.video, sample.audio))])
            else:
                continue
            titles.append(f"{item.file}{'' if item.has_audio else ' (no sound)'}: {item.captions[0]}")
        if clips:
            grid = trainer.make_image_into_grid(titles, clips)
            trainer.gallery.picture(f"{trainer.name}/training_clips", folder / "training_clips.png", grid, 0)
    if items and not titles:
        logger.info("Trainer '%s' shows no grid of its clips: the footage and the VAEs are both missing.", trainer.name)
