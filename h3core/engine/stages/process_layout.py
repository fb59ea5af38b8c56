"""Refuse a parallel layout that cannot work, with the reason."""

from __future__ import annotations

from h3core.config.schema import under
from h3core.custom_modules import AttentionProcessor, AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.loading import Storage
from h3core.engine.config import RunConfig
from h3core.errors import ConfigError

SPLITS_IF = {
    "attention": "defines only `attend` and treats all heads alike",
    "mlp": "treats all rows alike",
    "routing": "chooses without reading the rows, of which each process has only some",
}


def check_splits(attn_config: AttnConfig) -> None:
    """Refuse the processors that do not allow sequence parallelism."""
    for spec in attn_config.specs():
        cls = spec.find_class()
        own_forward = issubclass(cls, AttentionProcessor) and cls.forward is not AttentionProcessor.forward
        if own_forward or not vars(cls).get("splits"):
            problem = f"{spec.type} cannot be used with parallel.sequence unless it {SPLITS_IF[spec.kind]}."
            raise ConfigError("", f"{problem} If it does, set `splits = True` on its class.")


def check_layout(config: RunConfig, model: ConfigurableH3Transformer, storage: Storage) -> None:
    """Refuse settings that cannot work with the run's sharding or sequence parallelism."""
    shard, sequence, memory = config.parallel.shard, config.parallel.sequence, config.memory
    if memory.compile and max(shard, sequence) > 1:
        raise ConfigError(
            "memory.compile", "cannot be used with parallel.shard or parallel.sequence. Turn it off, or set both to 1."
        )
    if (heads := model.config.num_attention_heads) % sequence:
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise ConfigError("parallel.sequence", f"must divide the model's {heads} heads. Choose from: {sizes}.")
    if sequence > 1:
        for index, trainer in enumerate(config.trainers):
            for key, attn_config in trainer.attn_configs().items():
                with under(f"trainers.{index}.{key}"):
                    check_splits(attn_config)
    if shard == 1:
        return
    for key, asked in (
        ("memory.quantize", memory.quantize),
        ("transformer_path", storage.codings),
        ("memory.stream_blocks", memory.stream_blocks is True),
    ):
        if asked:
            raise ConfigError(key, "quantised or streamed weights cannot be sharded. Set parallel.shard to 1.")
    if config.lora is None and config.optimizer.name != "adamw":
        raise ConfigError("optimizer.name", "sharded weights need adamw: other optimizers' state cannot be sharded.")
