"""Say which weights a run would fetch from the hub, and how large they are, without fetching them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from huggingface_hub import constants

from h3core.device import GIB
from h3core.errors import ConfigError
from h3core.weights.comfyui.text_encoder import is_needed
from h3core.weights.commits import HubPath, at_commit
from h3core.weights.hub import OutOfReach, hub_address, hub_location
from h3core.weights.pretrained import RELEASED, Pretrained
from h3core.weights.remote import HubFile, cached_file, files_under, find_local, is_cached, list_files

# For when the hub cannot be reached. The text encoder's is that of the tensors that are used.
KNOWN_GIB = {
    f"{RELEASED}/transformer": 62.0,
    f"{RELEASED}/transformer_ref": 62.0,
    f"{RELEASED}/text_encoder": 48.0,
    f"{RELEASED}/vae": 9.7,
    f"{RELEASED}/audio_vae": 0.56,
    "Comfy-Org/MiniMax-H3/text_encoders/qwen3vl_32b_minimax_h3_bf16.safetensors": 47.97,
    "Comfy-Org/MiniMax-H3/text_encoders/qwen3vl_32b_minimax_h3_int8_convrot.safetensors": 25.28,
    "Comfy-Org/MiniMax-H3/text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors": 14.61,
    "Comfy-Org/MiniMax-H3/vae/minimax_h3_video_vae_fp16.safetensors": 4.85,
    "Comfy-Org/MiniMax-H3/vae/minimax_h3_video_vae_int8_convrot.safetensors": 2.62,
    "Comfy-Org/MiniMax-H3/vae/minimax_h3_audio_vae_fp32.safetensors": 0.56,
}


class Download(NamedTuple):
    component: str
    repo: str
    size: int | None  # in bytes; None if nothing tells
    listed: bool = True  # whether the hub gave the size

    def __str__(self) -> str:
        if self.size is None:
            size = "size unknown, since the hub cannot be reached"
        elif self.listed:
            size = f"{self.size / GIB:.2f} GiB"
        else:
            size = f"about {self.size / GIB:.1f} GiB (its known size; the hub cannot be reached)"
        return f"{self.component} from {self.repo}: {size}"


@dataclass(frozen=True)
class Downloads:
    """The weights that are not on this machine yet. False if there are none."""

    items: tuple[Download, ...]
    folder: Path  # the hub's cache, where they would go

    @property
    def total_bytes(self) -> int:
        return sum(item.size or 0 for item in self.items)

    @property
    def unknown(self) -> bool:
        """Whether something is missing that the hub did not list, so that the total is an estimate."""
        return not all(item.listed for item in self.items)

    def __bool__(self) -> bool:
        return bool(self.items)

    def __str__(self) -> str:
        return "\n".join(map(str, self.items)) or "nothing"


class DownloadSurvey:
    """Collects `Downloads`, asking the hub about each repository at most once."""

    def __init__(self, model: Pretrained) -> None:
        self.model = model
        self._items: list[Download] = []
        self._listings: dict[tuple[str, str | None], dict[str, HubFile] | None] = {}

    def result(self) -> Downloads:
        return Downloads(tuple(self._items), Path(constants.HF_HUB_CACHE))

    def add_component(self, component: str, vision: bool = False) -> None:
        """Add one of the base's components, or the single file that replaces it."""
        model = self.model
        if component in model.single_files:
            self.add_named(component, model.single_files[component])
        elif model.local is None:
            location = HubPath(model.name, model.commit, component)
            self._add(component, location, self._encoder_shards(vision) if component == "text_encoder" else None)

    def add_named(self, component: str, name: str) -> None:
        """Add a file or folder, unless it is local."""
        location = hub_location(name)
        if location and not Path(name).exists():
            self._add(component, at_commit(location))

    def _add(self, component: str, location: HubPath, only: set[str] | None = None) -> None:
        """Add what is missing of `location`. `only` has the paths of the files that are needed, if not all are."""
        listing = self._listing(location)
        if listing is not None:
            files = files_under(location, listing)
            needed = [path for path in files if only is None or path in only]
            size = sum(files[path].size for path in needed if not is_cached(location._replace(path=path), files[path]))
            if size:
                self._items.append(Download(component, location.repo, size))
            return
        if only:
            is_here = all(cached_file(location._replace(path=path)) for path in only)
        else:
            is_here = find_local(hub_address(location)) is not None
        if not is_here:
            gib = KNOWN_GIB.get(f"{location.repo}/{location.path}")
            self._items.append(Download(component, location.repo, round(gib * GIB) if gib else None, listed=False))

    def _listing(self, location: HubPath) -> dict[str, HubFile] | None:
        key = (location.repo, location.revision)
        if key not in self._listings:
            try:
                self._listings[key] = list_files(location.repo, location.revision)
            except OutOfReach:
                self._listings[key] = None
        return self._listings[key]

    def _encoder_shards(self, vision: bool) -> set[str] | None:
        try:
            index = self.model.config("text_encoder", "model.safetensors.index.json")
        except ConfigError:  # offline, and never fetched
            return None
        if index is None:
            return None
        files = {file for name, file in index["weight_map"].items() if is_needed(name, vision)}
        return {str(PurePosixPath("text_encoder", file)) for file in files}
