"""What the trainers of a run share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from h3core.data.cache.keys import Keys
from h3core.data.cache.store import Cache
from h3core.data.conditions import Source
from h3core.data.dataset import Sample, read_conditions, read_guide, read_text
from h3core.data.encoders import vaes
from h3core.data.items import GuideItem
from h3core.data.scan.captions import BLANK
from h3core.device import release_memory
from h3core.errors import DataError
from h3core.geometry import Geometry
from h3core.media.clip import Clip
from h3core.packing import Condition, Guide, Text
from h3core.sampling import Latents, Sampler, decode_latents
from h3core.weights import components
from h3core.weights.pretrained import Pretrained


class SharedModules(dict[str, Any]):
    """What the trainers of a run share. `vae`, `audio_vae`, `scheduler` and `audio_scheduler` load on first use.

    They are both items and attributes. Trainers add their own under any other name, with `load`.
    """

    def __init__(self, model: Pretrained, cache: Cache, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.cache, self.device, self.dtype = model, cache, device, dtype
        self._loaders: dict[str, Callable[[], Any]] = {
            "vae": lambda: vaes.load_vae(model, dtype),
            "audio_vae": lambda: vaes.load_audio_vae(model),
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
        """The tensors of the modules with nothing to train. A trainer that has such a module does not save it."""
        modules = (module for module in self.values() if isinstance(module, torch.nn.Module))
        frozen = (module for module in modules if not any(weight.requires_grad for weight in module.parameters()))
        return {tensor for module in frozen for tensor in (*module.parameters(), *module.buffers())}

    @property
    def geometry(self) -> Geometry:
        """The model's dimensions: how frames, pixels and samples map to latents and rows."""
        return self.model.geometry

    @cached_property
    def cache_keys(self) -> Keys:
        """The names of the cache's entries."""
        return Keys(self.model, self.cache)

    def text(self, prompt: str, conditions: Sequence[Source] = ()) -> Text:
        """A prompt's embedding. The text encoder is gone by now, so it must be in the cache."""
        if (entry := self.cache_keys.text(prompt, conditions)) not in self.cache:
            raise DataError(f"The prompt {prompt!r} was not encoded. Add it to the trainer's prompts_to_encode().")
        return read_text(self.cache, entry)

    def with_prompt(self, sample: Sample, prompt: str, conditions: Sequence[Source] = ()) -> Sample:
        """Give a sample's latents another encoded prompt, with these conditions in place of its own, and no mask."""
        text, blank = self.text(prompt, conditions), self.text(BLANK, conditions)
        sample = replace(sample, mask=None, unshown=None, inpaint_mask=None)
        return replace(sample, caption=prompt, text=text, blank=blank, conditions=self.conditions(conditions))

    def conditions(self, sources: Sequence[Source]) -> tuple[Condition, ...]:
        """A validation prompt's keyframes or references, encoded."""
        return read_conditions(self.cache, ((source.kind, *self.cache_keys.condition(source)) for source in sources))

    def guide(self, guide: GuideItem) -> Guide:
        """Read a validation prompt's guide, encoded."""
        return read_guide(self.cache, guide.frame, *self.cache_keys.guide(guide), guide.audio_latents)

    def sampler(self, transformer: torch.nn.Module) -> Sampler:
        """A sampler on `transformer` that decodes with the shared VAEs."""
        return Sampler(transformer, self["scheduler"], self["audio_scheduler"], self.geometry, self.decode)

    def decode(self, latents: Latents) -> Clip:
        """Turn latents into frames and sound.

        On a GPU the VAEs are read from disk for each clip, which takes far less time than sampling it did and leaves
        the host's memory to the streamed blocks. If a trainer has loaded them, they visit the device instead.
        """
        if self.device.type == "cpu":
            return decode_latents(latents, self["vae"], self["audio_vae"], self.geometry)
        places = {name: next(self[name].parameters()).device for name in ("vae", "audio_vae") if name in self}
        release_memory()  # what the allocator has cached is of other sizes
        try:
            return decode_latents(latents, self._on_device("vae"), self._on_device("audio_vae"), self.geometry)
        finally:
            for name, place in places.items():
                torch.nn.Module.to(self[name], place)
            release_memory()

    def _on_device(self, name: str) -> Any:
        if name in self:
            return torch.nn.Module.to(self[name], self.device)
        if name == "vae":  # in fp16, as in ComfyUI: it rounds eight times as finely as bf16
            return vaes.load_vae(self.model, torch.float16, device=self.device)
        return vaes.load_audio_vae(self.model, device=self.device)
