"""Put the user's trigger word into a recipe's trainers and validation prompts."""

from __future__ import annotations

from collections.abc import Sequence

from h3core.config.recipe import Recipe, Trainer
from h3core.data.triggers import replace_words, with_trigger, words_given


def use_trigger(recipe: Recipe, trigger: Sequence[str] | str) -> None:
    words = words_given(trigger)
    for trainer in recipe.trainers:
        put_in_prompts(trainer, words[0] if len(words) == 1 else "[trigger]")
        if len(words) == 1:
            trainer.data.set("trigger_word", words[0], after="dataset_name")
            continue
        trainer.data.remove("trigger_word")
        subjects = [{"word": word} for word in words]
        trainer.data.put(["subjects"], subjects, "each may have a `class_word` and a `folder`")


def put_in_prompts(trainer: Trainer, trigger: str) -> None:
    """Replace the recipe's trigger word, or else add one to the first prompt. The others show what is unchanged."""
    placeholder = trainer.data.get("trigger_word")

    def edit(index: int, prompt: str) -> str:
        if placeholder:
            return replace_words(prompt, [placeholder], lambda *_: trigger)
        return with_trigger(prompt, trigger) if index == 0 else prompt

    trainer.validation.edit_prompts("prompt", edit)
