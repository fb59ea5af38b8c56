"""Check a fitted recipe as `h3core check` will, before it is written."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from h3core.cli.recipe_edits.dataset import is_table, list_entries
from h3core.config.recipe import Recipe
from h3core.config.text import parse_yaml
from h3core.engine.checking import check_run
from h3core.engine.config import load_config
from h3core.errors import ConfigError, DataError
from h3core.trainers.trainer_config import TrainerConfig

MOST_FILES = 500  # that are decoded for it; more would keep the user waiting


def check_recipe(recipe: Recipe, has_dataset: bool) -> list[str]:
    """Raise what `check` would. Data is read only if the user gave it, since the recipe's is a placeholder."""
    notes = []

    def reads_data(trainer: TrainerConfig) -> bool:
        if not has_dataset:
            return False
        is_large = is_table(trainer.dataset_name) or len(list_entries(trainer.dataset_name)) > MOST_FILES
        if is_large:
            notes.append(f"{trainer.dataset_name} may take long to read, so only `h3core check` looks at its data.")
        return not is_large

    try:
        with without_warnings():
            check_run(load_config(parse_yaml(str(recipe))), reads_data=reads_data).require_trainable()
    except (ConfigError, DataError) as error:
        fix = "Fix that, or choose another --recipe or --trigger. Without arguments, `init` copies a recipe as it is."
        raise ConfigError("", f"No config was written, since it could not be trained.\n{error}\n{fix}") from None
    return list(dict.fromkeys(notes))


@contextmanager
def without_warnings() -> Iterator[None]:
    """`check` gives them, and it is the next command."""
    logger = logging.getLogger("h3core")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
