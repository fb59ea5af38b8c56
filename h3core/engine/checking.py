"""Check a run's config and its data without any weights, as `check` and `init` do."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

from h3core.config.schema import under
from h3core.data.cache.store import Cache
from h3core.data.scan.prompts import inspect_prompts
from h3core.data.scan.survey import Survey, survey
from h3core.engine.base_model import open_base, peek_transformer
from h3core.engine.config import RunConfig, trainer_class
from h3core.engine.stages.blueprint import Blueprint, check_trainers_processors, make_blueprint
from h3core.engine.stages.measuring import check_likeness
from h3core.errors import ConfigError
from h3core.geometry import Geometry
from h3core.trainers.trainer_config import TrainerConfig
from h3core.weights import side_models

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checked:
    """A run's data, which is listed even if the run cannot be built."""

    geometry: Geometry
    surveys: list[tuple[TrainerConfig, Survey]]
    blueprint: Blueprint | None
    problem: ConfigError | None

    def require_trainable(self) -> None:
        """Raise the first error that `train` would stop with, and give its warnings about the config."""
        for trainer, found in self.surveys:
            found.require_usable(trainer)
        if self.problem and not self.problem.key.endswith("path"):  # of weights, which may yet be fetched
            raise self.problem
        if self.blueprint:
            check_config(self.blueprint)
        else:
            logger.warning(
                "%s\nThe adapters, processors and trainers cannot be checked without that file.", self.problem
            )


def check_run(
    config: RunConfig, most_names: int | None = None, reads_data: Callable[[TrainerConfig], bool] = lambda _: True
) -> Checked:
    """Build the run and scan the data of the trainers that `reads_data` picks. A warning lists `most_names` files."""
    model = open_base(config, dimensions_only=True)
    peek_transformer(config, model, required=False)
    geometry, cache, surveys = model.geometry, Cache(config.cache_dir), []
    blueprint, problem = None, None
    try:
        blueprint = make_blueprint(config, model=model)
    except ConfigError as error:
        problem = error
    for index, trainer in enumerate(config.trainers):
        cls = trainer_class(trainer.trainer_name)
        if not (cls.uses_cache and reads_data(trainer)):
            continue
        with under(f"trainers.{index}"):
            trainer.check_against(geometry)
            found = cls.usable_data(trainer, survey(trainer, geometry, cache, cls.uses_columns, most_names=most_names))
        try:
            if blueprint and found.train:
                found = blueprint.runners[index].survey = blueprint.runners[index].selected(found)
        except ConfigError as error:
            problem = problem or error.under(f"trainers.{index}")
        surveys.append((trainer, found))
    return Checked(geometry, surveys, blueprint, problem)


def check_config(blueprint: Blueprint) -> None:
    check_trainers_processors(blueprint)
    for trainer in blueprint.trainers:
        check_likeness(trainer)
        if trainer.uses_cache and not trainer.survey.train:  # it was not read, and its validation may depend on it
            continue
        geometry, cache = trainer.cfg.reference_geometry(blueprint.model.geometry), blueprint.shared.cache
        try:
            with under(f"trainers.{trainer.index}"):
                shape, sound = trainer.validation_shape(), trainer.cfg.guide_sound
                inspect_prompts(
                    trainer.cfg.validation_prompts, shape, geometry, cache, sound, trainer.cfg.trigger_words()
                )
                if trainer.cfg.likeness_model:
                    side_models.look_up(trainer.cfg.likeness_model, "likeness_model")
        except ConfigError as error:
            logger.warning("%s `h3core train` will stop with this error.", error)
