"""Make a prediction once where several components ask for the same one."""

from __future__ import annotations

from typing import Any, NamedTuple

from h3core.custom_modules import ConfigurableH3Transformer
from h3core.custom_modules.lora.switching import AdapterState, adapter_layers
from h3core.sequence import Example, Prediction
from h3core.trainers.components.base import Component, Consult, Objective, needs_of
from h3core.trainers.frozen_base import FrozenBase


class Answer(NamedTuple):
    asker: Objective
    example: Example
    question: object
    prediction: Prediction


class SharedPredictions:
    """Remembers the predictions that one sample's components have asked for."""

    def __init__(self, consult: Consult, transformer: ConfigurableH3Transformer, base: FrozenBase | None) -> None:
        self.consult, self.transformer, self.base = consult, transformer, base
        self.answers: list[Answer] = []

    def for_component(self, asker: Objective) -> Consult:
        """Return its `consult`. Its own questions are always answered afresh, since it may mean them to differ."""
        if not shares_predictions(asker):
            return self.consult

        def consult(noised: Example, *, wanted: bool = True, **options: bool) -> Any:
            if not wanted:
                return None
            question = {name for name, value in options.items() if value}, self.model_state()
            for answer in self.answers:
                is_same = answer.asker is not asker and answer.question == question
                if is_same and noised.sample is answer.example.sample and noised.has_inputs_of(answer.example):
                    return copy_of(answer.prediction)
            prediction = self.consult(noised, **options)
            self.answers.append(Answer(asker, noised, question, copy_of(prediction)))
            return prediction

        return consult

    def model_state(self) -> object:
        """Describe all that `activate`, `carrying` and `frozen_base` change."""
        model = self.transformer
        carried = [(name, Same(value)) for name, value in model.side_inputs.items()]
        adapters, is_base = AdapterState(adapter_layers(model)).states, self.base and self.base.open_scopes
        return model.attn_config, model.route_seed, carried, adapters, is_base


class Same:
    """Equal only for one and the same object, which may be a tensor."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def shares_predictions(objective: Objective) -> bool:
    return isinstance(objective, Component) and objective.shares_predictions and needs_of(objective).no_grad_passes > 0


def copy_of(prediction: Prediction) -> Prediction:
    return prediction[0].clone(), prediction[1].clone()
