"""Make the samples of one validation, with the trainer's own conditioning, and log them with the metrics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from h3core.custom_modules.parallel.agreement import divide, in_rounds
from h3core.device import seed_globally
from h3core.errors import DataError
from h3core.evaluation.health import counting_passes
from h3core.evaluation.likeness import Likeness, likeness_metrics
from h3core.files import derive_seed
from h3core.media.clip import Clip
from h3core.media.store import StoredClips
from h3core.packing import Text
from h3core.reporting.samples import Record
from h3core.sampling import OWN_PREDICT, predict_plainly, set_to, steps_for
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.components import Example, Prediction
from h3core.trainers.components.base import name_of
from h3core.trainers.components.stages import of_stage
from h3core.trainers.trainer_config import SCHEDULE_KEYS

RECORDED = ("seed", "num_inference_steps", *SCHEDULE_KEYS)  # of a request
# What code that was written for training raises when a sample has no columns, file or clean clip.
NEEDS_A_CLIP = (LookupError, AttributeError, TypeError, ValueError, AssertionError, DataError)


class Sampled(NamedTuple):
    titles: list[str]
    clips: list[Clip]
    logs: dict[str, float]


class OwnPredict:
    """Predicts for a sampler as the trainer does in training, and says so where that cannot be done."""

    def __init__(self, trainer: BasicTrainer) -> None:
        self.trainer, self.works = trainer, True
        conditioning = of_stage(trainer.all_components(), "condition")
        self.components = [component for component in conditioning if getattr(component, "in_sampling", None)]
        self.undeclared = [name_of(part) for part in conditioning if getattr(part, "in_sampling", None) is None]

    def __call__(self, example: Example, text: Text | None) -> Prediction:
        trainer = self.trainer
        while self.undeclared:
            trainer.logger.warning(
                "Trainer '%s' trains with the conditioning of %s, but validation samples without it. Give that the "
                "attribute in_sampling: True to apply it there too, or False to turn this warning off.",
                trainer.name,
                self.undeclared.pop(),
            )
        for component in self.components:
            example = component(example, trainer.consult)
        if self.works:
            logs = dict(trainer.ext_logs)  # what `predict` logs is meant for training
            try:
                return trainer.predict(example, text)
            except NEEDS_A_CLIP as error:
                self.works = False
                trainer.logger.warning(
                    "Validation samples without the own conditioning of trainer '%s'. Its `predict` or `pack` failed "
                    "on a prompt, which has no clean clip and no columns: %.300r",
                    trainer.name,
                    error,
                )
            finally:
                trainer.ext_logs.clear()
                trainer.ext_logs.update(logs)
        return predict_plainly(trainer.transformer, trainer.shared_modules.geometry, example, text)


def sample_and_log(trainer: BasicTrainer, step: int, likeness: Mapping[str | None, Likeness]) -> None:
    requests, gallery = trainer.validation_requests(), trainer.gallery
    own_predict = trainer.transformer, OwnPredict(trainer)
    with StoredClips(gallery.folder / trainer.name) as clips, set_to(OWN_PREDICT, own_predict):
        titles, counts = sample_requests(trainer, requests, clips)
        metrics = {**trainer.ext_logs, **trainer.evaluate()}
        if trainer.accelerator.is_main_process:
            loras = gallery.loras(trainer.active_in["validation"].adapters or (), step)
            fields = [own for pair in zip(requests, counts, strict=True) for own in fields_of(*pair, loras)]
            places, words = prompted_results(fields), trainer.cfg.trigger_words()
            prompts = [fields[place]["prompt"] or "" for place in places]
            metrics |= likeness_metrics(likeness, prompts, lambda index: clips[places[index]].frames, words)
            gallery.record(trainer.log_name, step, metrics)
            if clips:
                gallery.show(trainer.name, step, titles, clips, trainer.make_image_into_grid(titles, clips), fields)


def fields_of(request: Mapping[str, Any], count: int, loras: list[Record]) -> list[Record]:
    """Describe the clips of one request. The last are the results, one for each scale; any before them are sources."""
    scales = list(request.get("guidance_scales", ()))
    scales = scales if 0 < len(scales) <= count else [None] * count
    prompt = request.get("prompt") if isinstance(request.get("prompt"), str) else None
    about = {"prompt": prompt, "from_dataset": prompt is None or "held_out" in request}
    settings = {key: request[key] for key in RECORDED if isinstance(request.get(key), int | float | str | list)}
    results = [{"role": "result", **about, **settings, "guidance_scale": scale, "loras": loras} for scale in scales]
    return [{"role": "source", **about}] * (count - len(results)) + results


def prompted_results(fields: Sequence[Record]) -> list[int]:
    """Find the places of the results that were sampled from a prompt, and not from a held-out clip's caption."""
    results = (place for place, own in enumerate(fields) if own["role"] == "result")
    return [place for place in results if not (fields[place]["from_dataset"] and fields[place]["prompt"] is not None)]


def sample_requests(
    trainer: BasicTrainer, requests: Sequence[Mapping[str, Any]], clips: StoredClips
) -> tuple[list[str], list[int]]:
    """Add each request's samples to `clips`, and return their titles and how many each request gave.

    The replicas take one request each at a time. The first process gets all samples, and the others' `ext_logs`.
    """
    titles: list[str] = []
    counts: list[int] = []
    if not requests:
        return titles, counts
    pipeline = trainer.construct_pipeline(trainer.shared_modules, trainer.transformer)

    def sample(index: int) -> Sampled:
        seed_globally(derive_seed(trainer.cfg.seed, "validation", index), trainer.accelerator.device)
        own_titles, own_clips = trainer.batched_validation_forward(pipeline, **requests[index])
        return Sampled(own_titles, own_clips, {name: float(value) for name, value in trainer.ext_logs.items()})

    passes, logs = sum(map(passes_for, trainer.processes.share_of(requests))), dict[str, float]()
    with counting_passes(trainer.transformer, f"Validating {trainer.name}", passes):
        for turn in in_rounds(trainer.processes, range(len(requests))):
            for result in divide(trainer.processes, turn, sample, everywhere=False):
                clips.extend(result.clips)
                titles += result.titles
                counts.append(len(result.clips))
                logs = result.logs | logs
    trainer.ext_logs.update(logs | trainer.ext_logs)
    return titles, counts


def passes_for(request: Mapping[str, Any]) -> int:
    """The transformer passes that the usual sampler makes for one validation request."""
    steps = len(request.get("levels") or ()) or request.get("num_inference_steps", 2) - 1  # that counts the final zero
    passes_a_step = sum(1 if scale == 1 else 2 for scale in request.get("guidance_scales", [1]))
    edit = request.get("edit")
    if edit:
        return int(steps_for(edit.strength, steps) * (edit.passes + passes_a_step))
    return int(steps * passes_a_step)
