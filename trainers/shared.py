"""What the trainers of a run share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from h3core.data.cache.keys import Keys
from h3core.data.cache.store import Cache
from h3core.data.conditions import Source
from h3core.data.dataset import read_conditions, read_text
from h3core.device import release_memory
from h3core.errors import DataError
from h3core.geometry import Geometry
from h3core.media.clip import Clip
from h3core.packing import Condition, Text
from h3core.sampling import Latents, Sampler, decode_latents
from h3core.weights import components
from h3core.weights.pretrained import Pretrained


class SharedModules(dict[str, Any]):
    """`vae`, `audio_vae`, `scheduler` and `audio_scheduler` load on first use, as items or as attributes.

    Trainers add their own under any other name: `shared_modules.load("scorer", load_scorer)`.
    """

    def __init__(self, model: Pretrained, cache: Cache, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.cache, self.device = model, cache, device
        self._loaders: dict[str, Callable[[], Any]] = {
            "vae": lambda: components.load_vae(model, dtype),
            "audio_vae": lambda: components.load_audio_vae(model),
            "scheduler": lambda: components.load_scheduler(model, "scheduler"),
            "audio_scheduler": lambda: components.load_scheduler(model, "audio_scheduler"),
        }

    def __missing__(self, name: str) -> Any:
        return self.load(name, self._loaders[name])

    def __getattr__(self, name: str) -> Any:
        if name in self or name in vars(self).get("_loaders", ()):
            return self[name]
        raise AttributeError(f"No shared module is called {name!r}. Add it in init_shared_modules.")

    def load(self, name: str, loader: Callable[[], Any]) -> Any:
        """The module `name`, from `loader` only if no trainer has loaded it yet."""
        if name not in self:
            self[name] = loader()
        return self[name]

    def frozen_tensors(self) -> set[torch.Tensor]:
        """Those of the modules with nothing to train. A trainer that holds such a module does not save it."""
        modules = (module for module in self.values() if isinstance(module, torch.nn.Module))
        frozen = (module for module in modules if not any(weight.requires_grad for weight in module.parameters()))
        return {tensor for module in frozen for tensor in (*module.parameters(), *module.buffers())}

    @property
    def geometry(self) -> Geometry:
        return self.model.geometry

    @cached_property
    def cache_keys(self) -> Keys:
        return Keys(self.model, self.cache)

    def text(self, prompt: str, conditions: Sequence[Source] = ()) -> Text:
        """A prompt's embedding. The text encoder is gone by now, so it must be in the cache."""
        if (entry := self.cache_keys.text(prompt, conditions)) not in self.cache:
            raise DataError(f"The prompt {prompt!r} was not encoded. Add it to the trainer's prompts_to_encode().")
        return read_text(self.cache, entry)

    def conditions(self, sources: Sequence[Source]) -> tuple[Condition, ...]:
        return read_conditions(self.cache, ((source.kind, *self.cache_keys.condition(source)) for source in sources))

    def sampler(self, transformer: torch.nn.Module) -> Sampler:
        return Sampler(transformer, self["scheduler"], self["audio_scheduler"], self.geometry, self.decode)

    def decode(self, latents: Latents) -> Clip:
        """The VAEs wait on the host, and visit the device only for this."""
        vaes = (self["vae"], self["audio_vae"])
        try:
            vae, audio_vae = (torch.nn.Module.to(vae, self.device) for vae in vaes)
            return decode_latents(latents, vae, audio_vae, self.geometry)
        finally:
            if self.device.type != "cpu":
                for vae in vaes:
                    torch.nn.Module.to(vae, "cpu")
                release_memory()
