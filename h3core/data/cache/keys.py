"""Name the cache entries of an item's video, sound and captions, for a given checkpoint."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from h3core.data.cache.store import Cache
from h3core.data.conditions import Source
from h3core.data.items import GuideItem, Item
from h3core.errors import CheckpointError
from h3core.files import digest
from h3core.weights.hub import SAFE_FILES, OutOfReach
from h3core.weights.pretrained import Pretrained
from h3core.weights.remote import cached_snapshot, list_location


class Keys:
    def __init__(self, model: Pretrained, cache: Cache) -> None:
        self.model, self.cache = model, cache
        self._fingerprints: dict[str, str] = dict(cache.bundle.encoders) if cache.bundle else {}

    def video(self, item: Item) -> str:
        return "video/" + (item.video_id if item.row is not None else digest(self.fingerprint("vae"), item.video_id))

    def audio(self, item: Item) -> str:
        """Name the entry of the item's sound. For an item without sound, that entry is encoded silence."""
        if item.row is not None and item.audio_id:
            return f"audio/{item.audio_id}"
        sound = item.audio_id or ("silence", self.model.geometry.audio_samples(item.cut.num_frames))
        return "audio/" + digest(self.fingerprint("audio_vae"), sound)

    def text(self, caption: str, conditions: Sequence[Source] = ()) -> str:
        shown = [self.fingerprint("processor"), *(source.id for source in conditions)] if conditions else []
        return "text/" + digest(self.fingerprint("text_encoder"), self.fingerprint("tokenizer"), caption, *shown)

    def condition(self, source: Source) -> tuple[str | None, str | None]:
        """Name the entries of a keyframe's or reference's picture and sound."""
        video = "video/" + digest(self.fingerprint("vae"), source.id) if source.cut else None
        return video, "audio/" + digest(self.fingerprint("audio_vae"), source.id) if source.samples else None

    def mask(self, item: Item) -> str | None:
        return "mask/" + digest(item.mask.id, self.model.geometry.spatial_ratio) if item.mask else None

    def inpaint_mask(self, item: Item) -> str | None:
        mask, size = item.inpaint_mask, (item.cut.num_frames, self.model.geometry.spatial_ratio)
        return "mask/" + digest("inpaint", mask.id, size) if mask else None

    def guide(self, guide: GuideItem) -> tuple[str | None, str | None]:
        """Name the entries of a guide's picture and sound."""
        return self.video(guide.video) if guide.video else None, self.audio(guide.audio) if guide.audio else None

    def texts(self, item: Item, conditions: Sequence[Source] = ()) -> list[str]:
        return [f"text/{item.text_id}"] if item.text_id else [self.text(text, conditions) for text in item.captions]

    def fingerprint(self, component: str) -> str:
        """Hash the component's files. If they are gone or cannot be reached, return their last fingerprint."""
        if component not in self._fingerprints:
            if files := self._digests(component):
                known = digest(files)
                self.cache.remember("encoders", self._origin(component), known)
            else:
                known = self.last_fingerprint(component) or self._offline_fingerprint(component)
            self._fingerprints[component] = known
        return self._fingerprints[component]

    def fingerprints(self) -> dict[str, str]:
        """Return the fingerprints that have been used so far, by component."""
        return dict(self._fingerprints)

    def last_fingerprint(self, component: str) -> str | None:
        """The fingerprint that the component had when this cache last saw its files."""
        return self._fingerprints.get(component) or self.cache.recall("encoders", self._origin(component))

    def _origin(self, component: str) -> list[str]:
        model = self.model
        origin = [model.name, component]
        if model.revision is not None:
            origin.append(model.revision)
        if component in model.single_files:
            origin.append(model.single_files[component])
        return origin

    def _offline_fingerprint(self, component: str) -> str:
        """Hash the files that are on this machine. The hub's cache may have only some text encoder shards."""
        model = self.model
        if component in model.single_files:
            return digest(self._with_config(component, self.cache.content_digest(model.single_file(component))))
        if model.local is not None:
            raise CheckpointError(f"The files of {model.name}/{component} cannot be found. Download them.")
        snapshot = cached_snapshot(model.name, model.commit)
        if component == "text_encoder" and snapshot and any((snapshot / component).glob("*.safetensors")):
            return digest(self._digests_in(snapshot / component))
        return digest(self._digests_in(model.folder(component)))

    def _single_file_digests(self, component: str) -> dict[str, str]:
        """Hash a component's single file. A file on the hub and a local copy of any name give the same result."""
        name = self.model.single_files[component]
        if os.path.isfile(name):
            return self._with_config(component, self.cache.content_digest(Path(name)))
        try:
            location, files = list_location(name)
        except OutOfReach:
            return {}
        return self._with_config(component, files[location.path].digest)

    def _with_config(self, component: str, weights: str) -> dict[str, str]:
        return {"weights": weights, "config": digest(self.model.config(component))}

    def _digests(self, component: str) -> dict[str, str]:
        if component in self.model.single_files:
            return self._single_file_digests(component)
        if self.model.local is None:
            return self.model.hub_digests(component)
        if component not in ("tokenizer", "processor") and not self.model.has_local_weights(component):
            return {}
        return self._digests_in(self.model.local / component)

    def _digests_in(self, folder: Path) -> dict[str, str]:
        files = (file for pattern in SAFE_FILES for file in folder.glob(pattern))
        return {file.name: self.cache.content_digest(file) for file in files if not file.name.startswith(".")}
