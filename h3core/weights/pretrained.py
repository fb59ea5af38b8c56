"""A checkpoint in the released repository's layout: a folder, a hub id, or `mini`."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from h3core.errors import CheckpointError, ConfigError
from h3core.geometry import Geometry
from h3core.weights import kinds
from h3core.weights.commits import HubPath, at_commit, file_digests
from h3core.weights.hub import SAFE_FILES, advice, fetch, locate, looks_like_hub_id
from h3core.weights.remote import find_local
from h3core.weights.shards import indexed_files

logger = logging.getLogger(__name__)

RELEASED = kinds.RELEASED
MINI = "mini"
MINI_FOLDER = Path(__file__).parent.parent / "mini" / "checkpoint"
KEY = kinds.BASE_KEY
PARTITIONS = ("transformer", "transformer_ref")
PIPELINE_KEYS = ("canvas_short_edge", "canvas_max_pixels", "reference_image_short_edge")


class Pretrained:
    """Finds a checkpoint's files. From the hub it fetches only the components that are asked for.

    `single_files` names ComfyUI's files, here or on the hub, that give the weights of `text_encoder`, `vae` or
    `audio_vae`. The checkpoint then gives only that component's config.
    """

    def __init__(
        self,
        name: str,
        partition: str = "transformer",
        revision: str | None = None,
        single_files: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.partition, self.revision = name, partition, revision
        self.single_files = dict(single_files or {})
        self.local = MINI_FOLDER if name == MINI else Path(name) if Path(name).is_dir() else None
        kinds.check_base(name, self.local, partition)
        if self.local is None and not looks_like_hub_id(name):
            raise ConfigError(KEY, f"{name} is not a folder. Give a checkpoint's folder, a hub id, or '{MINI}'.")

    @cached_property
    def commit(self) -> str | None:
        """The commit that a checkpoint on the hub is read from; the revision as given, if that cannot be found out."""
        return at_commit(HubPath(self.name, self.revision)).revision

    def config(self, component: str, file: str = "config.json") -> dict[str, Any] | None:
        """A component's config without its `_private` keys, or None if the checkpoint has none."""
        path = self.local / component / file if self.local else self._fetch(Path(component, file).as_posix())
        if path is None or not path.is_file():
            return None
        try:
            config = json.loads(path.read_bytes())
            kinds.check_class(self.name, config)
        except (ValueError, AttributeError) as error:
            raise CheckpointError(f"{path} is damaged ({error}). Download it again.") from None
        return {key: value for key, value in config.items() if not key.startswith("_")}

    def _fetch(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        commit = self.commit
        try:
            return Path(hf_hub_download(self.name, file, revision=commit))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError:
            problem = f"{self.name} has no branch, tag or commit {commit!r}. Correct it, or remove the key."
            raise kinds.WrongModel("revision", problem) from None
        except Exception as error:  # the hub's client raises many kinds, and each means the same here
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            if is_offline and try_to_load_from_cache(self.name, file, revision=commit):
                return None  # the hub's cache remembers that there is no such file
            raise ConfigError(KEY, f"{self.name} is not a folder, and cannot be downloaded: {advice(error)}") from None

    def single_file(self, component: str) -> Path:
        """The file that gives this component's weights, downloaded if need be."""
        try:
            return locate(self.single_files[component])
        except ConfigError as error:
            raise error.under(f"{component}_path") from None

    def folder(self, component: str, files: Sequence[str] = SAFE_FILES) -> Path:
        patterns = [f"{component}/{file}" for file in files]
        root = self.local or fetch(HubPath(self.name, self.revision), patterns, component)
        if not (root / component).is_dir():
            raise CheckpointError(f"{self.name} has no {component}/ folder, and this run needs it. Download it.")
        return root / component

    def weights_folder(self, component: str) -> Path:
        folder = self.folder(component)
        if not any(folder.glob("*.safetensors")):
            raise CheckpointError(f"{folder} has no .safetensors file, and this run needs its weights. Download them.")
        return folder

    def shards_with(self, component: str, needed: Callable[[str], bool]) -> list[Path]:
        """Fetch and list only those files of a transformers model that contain a needed tensor."""
        index = self.folder(component, ["*.json"]) / "model.safetensors.index.json"
        listed = indexed_files(index) if index.exists() else None
        names = sorted({file for name, file in listed.items() if needed(name)}) if listed else ["model.safetensors"]
        folder = self.folder(component, names)
        return [folder / name for name in names]

    def has_local_weights(self, component: str) -> bool:
        if component in self.single_files:
            return find_local(self.single_files[component]) is not None
        return self.local is not None and any((self.local / component).glob("*.safetensors"))

    def hub_digests(self, component: str) -> dict[str, str]:
        """File names and content hashes, without downloading; empty if the hub cannot be reached."""
        try:
            files = file_digests(HubPath(self.name, self.commit, component))
        except Exception:  # as in `_fetch`; the caller falls back to what it saw last
            return {}
        return {Path(path).name: sha for path, sha in files.items() if Path(path).parent == Path(component)}

    @cached_property
    def transformer_config(self) -> dict[str, Any]:
        config = self.config(self.partition)
        if config is None:
            folder = f"{self.partition}/"
            raise ConfigError(KEY, f"{self.name} has no {folder}config.json. Give the parent of {folder}.")
        return config

    def use_transformer(self, config: dict[str, Any]) -> None:
        """Take another transformer's config in place of the checkpoint's own, if it fits the encoders."""
        self.check_transformer(config)
        self.transformer_config = config

    def check_transformer(self, config: dict[str, Any]) -> None:
        """Raise unless a transformer with this config takes what the encoders give."""
        encoders = {
            "in_channels": (self.config("vae") or {}).get("latent_channels"),
            "audio_in_channels": (self.config("audio_vae") or {}).get("latent_channels"),
            "text_dim": (self.config("text_encoder") or {}).get("text_config", {}).get("hidden_size"),
        }
        for key, size in encoders.items():
            if size is not None and config.get(key, size) != size:
                raise ConfigError("", f"its {key} is {config[key]}, but the encoders of {self.name} give {size}.")

    @cached_property
    def geometry(self) -> Geometry:
        released, transformer = Geometry(), self.transformer_config
        pipeline = self.config("", "modular_model_index.json") or {}
        geometry = Geometry(
            **{key: pipeline[key] for key in PIPELINE_KEYS if key in pipeline},
            video_channels=transformer.get("in_channels", released.video_channels),
            patch_size=tuple(transformer.get("patch_size", released.patch_size)),
            audio_channels=transformer.get("audio_in_channels", released.audio_channels),
            text_dim=transformer.get("text_dim", released.text_dim),
            sample_rate=(self.config("audio_vae") or {}).get("sampling_rate", released.sample_rate),
        )
        if (vae := self.config("vae")) is None:  # a finished cache trains without the VAE
            return geometry
        return replace(
            geometry,
            spatial_ratio=math.prod(vae["spatial_downsample_factors"]),
            frames_per_chunk=vae["clip_length"],
            latents_per_chunk=math.ceil(vae["clip_length"] / math.prod(vae["temporal_downsample_factors"])),
        )


class Released(Pretrained):
    """The released model's dimensions, which are the stock classes' defaults, without any of its files."""

    def __init__(self, partition: str = "transformer") -> None:
        super().__init__(RELEASED, partition)

    def config(self, component: str, file: str = "config.json") -> dict[str, Any] | None:
        return {} if component in PARTITIONS else None


def dimensions_of(name: str, partition: str = "transformer") -> Pretrained:
    """Open a model for a command that needs no weights. If its configs cannot be read, use the released model's."""
    return or_released(lambda: Pretrained(name, partition), partition)


def or_released(open_model: Callable[[], Pretrained], partition: str, has_transformer: bool = True) -> Pretrained:
    """Open a model, or the released one if its configs cannot be read. A model of another kind is still an error."""
    try:
        model = open_model()
        if has_transformer or model.config("vae") is None:
            model.transformer_config  # noqa: B018  fetches it
    except kinds.WrongModel:
        raise
    except ConfigError as error:
        logger.warning("%s\nUsing the released model's dimensions instead.", error)
        return Released(partition)
    return model
