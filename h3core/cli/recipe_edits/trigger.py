"""Put the user's trigger word into a recipe's trainers and validation prompts."""

from __future__ import annotations

from h3core.config.recipe import Recipe, Trainer
from h3core.data.scan.captions import with_trigger
from h3core.errors import ConfigError


def use_trigger(recipe: Recipe, trigger: str) -> None:
    trigger = trigger.strip()
    if not trigger or not trigger.isprintable():
        raise ConfigError("--trigger", f"{trigger!r} must be one or a few words, on one line.")
    for trainer in recipe.trainers:
        put_in_prompts(trainer, trigger)
        trainer.data.set("trigger_word", trigger, after="dataset_name")


def put_in_prompts(trainer: Trainer, trigger: str) -> None:
    """Replace the recipe's trigger word, or else add one to the first prompt. The others show what is unchanged."""
    placeholder = trainer.data.get("trigger_word")

    def edit(index: int, prompt: str) -> str:
        if placeholder:
            return prompt.replace(placeholder, trigger)
        return with_trigger(prompt, trigger) if index == 0 else prompt

    trainer.validation.edit_prompts("prompt", edit)
