"""Open a run's base weights: the checkpoint, and the files that replace some of its components."""

from __future__ import annotations

import logging

from h3core.config.schema import under
from h3core.data.cache.keys import Keys
from h3core.data.cache.store import Cache
from h3core.engine.config import RunConfig
from h3core.errors import ConfigError
from h3core.weights import kinds
from h3core.weights.comfyui.files import check_single_file
from h3core.weights.downloads import Downloads, DownloadSurvey
from h3core.weights.hub import OutOfReach, hub_address, hub_location, locate
from h3core.weights.pretrained import Pretrained, or_released
from h3core.weights.remote import weight_files_in
from h3core.weights.source import DiffusersSource, open_source, peek_source

__all__ = ["Downloads", "list_downloads", "open_base", "open_transformer", "peek_transformer"]

logger = logging.getLogger(__name__)


def open_base(config: RunConfig, *, dimensions_only: bool = False) -> Pretrained:
    """Open the base model. Only its configs and the headers of its files are read.

    `dimensions_only` is for commands that need no weights. A base that cannot be reached then counts as the released
    one, and a file that cannot be reached only gives a warning.
    """
    named = {component: getattr(config, f"{component}_path") for component in kinds.COMPONENTS}
    single_files = {component: at_revision(config, name) for component, name in named.items() if name is not None}

    def open_model() -> Pretrained:
        model = Pretrained(config.pretrained_model_name_or_path, config.partition, config.revision, single_files)
        if model.local and config.revision is not None:
            raise kinds.WrongModel("revision", f"is for a hub id, but {model.name} is a folder. Remove it.")
        model.config("", "modular_model_index.json")  # names another architecture
        return model

    if dimensions_only:
        model = or_released(open_model, config.partition, has_transformer=config.transformer_path is None)
        model.single_files = single_files
    else:
        model = open_model()
    for component, name in single_files.items():
        with under(f"{component}_path"):
            try:
                check_single_file(model, component, name)
            except OutOfReach as error:
                # A finished cache trains without the encoders.
                if not dimensions_only and not Keys(model, Cache(config.cache_dir)).last_fingerprint(component):
                    raise
                logger.warning("%s_path: %s", component, error)
    return model


def at_revision(config: RunConfig, name: str) -> str:
    """Add the config's revision to `name`, if that is in the base's own repository and has no revision yet."""
    location = hub_location(name)
    if location and location.path and location.repo == config.pretrained_model_name_or_path and config.revision:
        return hub_address(location._replace(revision=location.revision or config.revision))
    return name


def peek_transformer(config: RunConfig, model: Pretrained, *, required: bool = True) -> DiffusersSource | None:
    """Open the source that `transformer_path` names, without a large download. Return None if the key is not set.

    `model` takes its dimensions. Load weights from `open_transformer`'s source, not from this one.
    Unless it is `required`, a source that is out of reach gives a warning and None.
    """
    if config.transformer_path is None:
        return None
    name = at_revision(config, config.transformer_path)
    with under("transformer_path"):
        try:
            kinds.check_not_above_transformer(name, weight_files_in(name), config.partition)
            source = peek_source(name, config.transformer_qkv)
        except OutOfReach as error:
            if required:
                raise
            logger.warning("transformer_path: %s", error)
            return None
        adopt_transformer(config, model, source)
    if kinds.partition_named(name) not in (None, config.partition):
        logger.warning(
            "transformer_path: the name of %s suggests that it is not the %s partition, which the task %s trains.",
            name,
            kinds.ORIGINAL_FOLDERS[config.partition],
            config.trainers[0].task,
        )
    return source


def open_transformer(config: RunConfig, model: Pretrained) -> DiffusersSource:
    """Open the transformer's weights, from `transformer_path` or else from the base. Download them if needed."""
    if config.transformer_path is None:
        return open_source(model.weights_folder(config.partition))
    name = at_revision(config, config.transformer_path)
    with under("transformer_path"):
        kinds.check_not_above_transformer(name, weight_files_in(name), config.partition)
        source = open_source(locate(name), config.transformer_qkv)
        adopt_transformer(config, model, source)
    return source


def adopt_transformer(config: RunConfig, model: Pretrained, source: DiffusersSource) -> None:
    model.use_transformer(source.config)
    if source.time_table is not None and config.lora is None:
        raise ConfigError("", "is pruned, so it cannot become a stock model. Train a LoRA, or use an unpruned file.")


def list_downloads(
    config: RunConfig, model: Pretrained, *, encoders: bool = True, vaes: bool = True, transformer: bool = True
) -> Downloads:
    """List the weights that the run would download. The flags say which parts of the model it needs."""
    survey = DownloadSurvey(model)
    if transformer:
        if config.transformer_path is None:
            survey.add_component(config.partition)
        else:
            survey.add_named("transformer", at_revision(config, config.transformer_path))
        for adapter in (config.lora, *config.adapters.values(), *config.frozen_adapters):
            if adapter is not None and adapter.path is not None:
                survey.add_named("LoRA", adapter.path)
    if encoders:
        survey.add_component("text_encoder", vision=shows_pictures(config))
    if vaes:
        survey.add_component("vae")
        survey.add_component("audio_vae")
    return survey.result()


def shows_pictures(config: RunConfig) -> bool:
    """Whether the text encoder will be shown keyframes or references."""
    for trainer in config.trainers:
        prompts = [prompt for prompt in trainer.validation_prompts if not isinstance(prompt, str)]
        if trainer.task != "t2va" or any(p.first_frame or p.last_frame or p.references for p in prompts):
            return True
    return False
