"""Turn the model back into what it was before training, for a moment."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from h3core.custom_modules import ConfigurableH3Transformer
from h3core.custom_modules.lora.adapters import lora_weights
from h3core.custom_modules.parallel.sharding import local
from h3core.errors import TrainingError


class TornWeights(TrainingError):
    """The model's weights are a mix of two versions, so they must not be saved."""


class FrozenBase:
    """Turns the transformer back into the base: trained adapters off, other trained weights swapped for copies."""

    def __init__(self, transformer: ConfigurableH3Transformer, adapters: Iterable[str]) -> None:
        self.transformer, self.adapters = transformer, set(adapters)
        self.copies = [(weight, local(weight).clone()) for weight in needing_copies(transformer)]
        self.open_scopes = 0

    def equals_model(self) -> bool:
        """Tell whether the model has learned nothing yet."""
        if any(has_learned(self.transformer, adapter) for adapter in self.adapters):
            return False
        return all(torch.equal(local(weight), copy) for weight, copy in self.copies)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Act as the base. Use it before the forward pass with gradients, never between that and its backward pass."""
        config = self.transformer.attn_config
        frozen = [name for name in config.adapters or () if name not in self.adapters]
        with (
            swapped([(local(w), copy) for w, copy in self.copies]),
            self.transformer.activate(replace(config, adapters=frozen)),
        ):
            self.open_scopes += 1
            try:
                yield
            finally:
                self.open_scopes -= 1


def has_learned(transformer: ConfigurableH3Transformer, adapter: str) -> bool:
    """Tell whether an adapter changes the model. A new one does not, because its B matrices are zero."""
    return any(weight.any() for name, weight in lora_weights(transformer, adapter).items() if ".lora_B." in name)


def needing_copies(transformer: ConfigurableH3Transformer) -> list[torch.nn.Parameter]:
    return [weight for name, weight in transformer.named_parameters() if weight.requires_grad and ".lora_" not in name]


@contextmanager
def swapped(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[None]:
    """Exchange the values of each pair within the scope."""

    @torch.no_grad()
    def swap() -> None:
        try:
            for first, second in pairs:
                spare = first.clone()
                first.copy_(second)
                second.copy_(spare)
        except BaseException as error:  # Ctrl-C too
            raise TornWeights(f"The weights were left half exchanged with their copies: {error!r}") from error

    swap()
    try:
        yield
    finally:
        swap()
