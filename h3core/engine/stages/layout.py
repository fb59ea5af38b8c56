"""Refuse a parallel layout that cannot work, with the reason."""

from __future__ import annotations

from h3core.custom_modules import AttentionProcessor, ConfigurableH3Transformer
from h3core.custom_modules.loading import Storage
from h3core.engine.config import RunConfig
from h3core.errors import ConfigError


def check_layout(config: RunConfig, model: ConfigurableH3Transformer, storage: Storage) -> None:
    shard, sequence, memory = config.parallel.shard, config.parallel.sequence, config.memory
    if memory.compile and max(shard, sequence) > 1:
        raise ConfigError("memory.compile", "a compiled block holds no collectives. Turn it off, or use replicas only.")
    if (heads := model.config.num_attention_heads) % sequence:
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise ConfigError("parallel.sequence", f"must divide the model's {heads} heads. Choose from: {sizes}.")
    for index, trainer in enumerate(config.trainers if sequence > 1 else ()):
        for spec in (spec for attn_config in trainer.attn_configs().values() for spec in attn_config.specs()):
            cls = type(spec.create())
            own_forward = issubclass(cls, AttentionProcessor) and cls.forward is not AttentionProcessor.forward
            if own_forward or not vars(cls).get("splits"):
                alike = "defines only `attend` and treats all heads" if spec.kind == "attention" else "treats all rows"
                problem = f"{spec.type} cannot be used with parallel.sequence unless it {alike} alike."
                raise ConfigError(
                    f"trainers.{index}.attn_config", f"{problem} If so, set `splits = True` on its class."
                )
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
        raise ConfigError("optimizer.name", "sharded weights need adamw: the others keep state that spans the shards.")
