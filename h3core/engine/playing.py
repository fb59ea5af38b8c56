"""Load a run's saved results, and validate each at each strength."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from h3core.config.schema import under
from h3core.device import own_randomness
from h3core.engine.config import RunConfig, load_config
from h3core.engine.launch import start_accelerator
from h3core.engine.output.export import load_export
from h3core.engine.preflight import final_plan, name_device, preflight
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.cache_use import keeping_entries
from h3core.engine.stages.data import encode_data
from h3core.engine.stages.loading import assemble, holding_memory, load_model
from h3core.engine.stages.measuring import load_embedders, start_measuring
from h3core.engine.validation import evaluating
from h3core.errors import ConfigError
from h3core.evaluation.damage import Protection
from h3core.reporting.gallery import Shown, Variant
from h3core.trainers.basic import BasicTrainer

Results = Mapping[int, Path | None]  # each step's folder; None for the base


class Played(NamedTuple):
    files: list[Path]
    shown: dict[tuple[int, float], Shown]  # by step and strength
    protections: dict[str, Protection]


def play(run: RunConfig, results: Results, scales: Sequence[float], root: Path, measures: bool) -> Played:
    """Sample into `root`. LoRAs share one loaded model, and each step of a full fine-tune is a model of its own."""
    played = Played([], {}, {})
    for group in [results] if run.lora else [{step: saved} for step, saved in sorted(results.items())]:
        play_on_one_model(load_config(run), group, scales, root, measures, played)
    return played


def play_on_one_model(
    run: RunConfig, results: Results, scales: Sequence[float], root: Path, measures: bool, played: Played
) -> None:
    if run.lora is None and (saved := next(iter(results.values()))):
        run.transformer_path, run.transformer_qkv = str(saved / run.partition), None
    accelerator = start_accelerator()
    name_device(run, accelerator.device)
    blueprint = make_blueprint(run, accelerator, trains=False, measures=measures, gallery_folder=root)
    runners = [runner for runner in blueprint.runners if blueprint.plays(runner.trainer)]
    if not runners:
        raise ConfigError("trainers.0.validation_prompts", "there is nothing to sample. Give a prompt.")
    scanned, embedders = preflight(blueprint), load_embedders(blueprint)
    with own_randomness(blueprint.device, run.seed), keeping_entries(scanned), holding_memory(blueprint):
        encoded = encode_data(scanned)
        assembly = assemble(load_model(blueprint, final_plan(encoded)), encoded)
        for runner in (runner for runner in runners if blueprint.measures_with_data(runner.trainer)):
            with under(f"trainers.{runner.trainer.index}"):
                start_measuring(blueprint, runner, embedders)
                runner.open_data(0, 0)
            played.protections[runner.trainer.log_name] = runner.protection
        for step, saved in sorted(results.items()):  # the base comes first, while the adapters are still zero
            if saved:
                load_export(assembly, saved)
            for scale in scales if saved else [1.0]:
                with blueprint.gallery.variant(Variant(saved, scale)) as played.shown[step, scale]:
                    for runner in runners:
                        validate_at(runner.trainer, step, scale)
    played.files.extend(blueprint.gallery.written)


def validate_at(trainer: BasicTrainer, step: int, scale: float) -> None:
    in_use = (trainer.cfg.validation_attn_config or trainer.cfg.attn_config).adapters
    with evaluating(trainer), trainer.transformer.activate(strength=scale if scale != 1 and in_use else None):
        trainer.do_validation(step, final=True)
