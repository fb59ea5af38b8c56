"""Which cache entry holds an item's video, sound or caption under a given checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from h3core.data.cache.store import Cache
from h3core.data.conditions import Source
from h3core.data.items import Item
from h3core.errors import CheckpointError
from h3core.files import digest
from h3core.weights.hub import SAFE_FILES
from h3core.weights.pretrained import Pretrained


class Keys:
    def __init__(self, model: Pretrained, cache: Cache) -> None:
        self.model, self.cache = model, cache
        self._fingerprints: dict[str, str] = {}

    def video(self, item: Item) -> str:
        return "video/" + (item.video_id if item.row is not None else digest(self.fingerprint("vae"), item.video_id))

    def audio(self, item: Item) -> str:
        """Encoded silence for an item without sound."""
        if item.row is not None and item.audio_id:
            return f"audio/{item.audio_id}"
        sound = item.audio_id or ("silence", self.model.geometry.audio_samples(item.cut.num_frames))
        return "audio/" + digest(self.fingerprint("audio_vae"), sound)

    def text(self, caption: str, conditions: Sequence[Source] = ()) -> str:
        shown = [self.fingerprint("processor"), *(source.id for source in conditions)] if conditions else []
        return "text/" + digest(self.fingerprint("text_encoder"), self.fingerprint("tokenizer"), caption, *shown)

    def condition(self, source: Source) -> tuple[str | None, str | None]:
        """The entries of its picture and of its sound."""
        video = "video/" + digest(self.fingerprint("vae"), source.id) if source.cut else None
        return video, "audio/" + digest(self.fingerprint("audio_vae"), source.id) if source.samples else None

    def mask(self, item: Item) -> str | None:
        return "mask/" + digest(item.mask.id, self.model.geometry.spatial_ratio) if item.mask else None

    def texts(self, item: Item, conditions: Sequence[Source] = ()) -> list[str]:
        return [f"text/{item.text_id}"] if item.text_id else [self.text(text, conditions) for text in item.captions]

    def fingerprint(self, component: str) -> str:
        """A digest of the component's files. If they are gone or out of reach, the one they last had."""
        if component not in self._fingerprints:
            key = (self.model.name, component)
            if files := self._digests(component):
                self.cache.remember("encoders", key, digest(files))
            known = self.cache.recall("encoders", key)
            if known is None and self.model.local is None:  # offline, with a copy downloaded by other means
                known = digest(self._digests_in(self.model.folder(component)))
            if known is None:
                raise CheckpointError(f"The files of {self.model.name}/{component} cannot be found. Download them.")
            self._fingerprints[component] = known
        return self._fingerprints[component]

    def _digests(self, component: str) -> dict[str, str]:
        if self.model.local is None:
            return self.model.hub_digests(component)
        if component not in ("tokenizer", "processor") and not self.model.has_local_weights(component):
            return {}
        return self._digests_in(self.model.local / component)

    def _digests_in(self, folder: Path) -> dict[str, str]:
        files = (file for pattern in SAFE_FILES for file in folder.glob(pattern))
        return {file.name: self.cache.content_digest(file) for file in files if not file.name.startswith(".")}
