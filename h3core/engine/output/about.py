"""What an export says of itself. Exports get shared, so this has no path, and of the captions only trigger words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

from h3core import __version__
from h3core.config.interpolation import map_values
from h3core.data.triggers import words_shown
from h3core.engine.config import RunConfig
from h3core.files import is_absolute
from h3core.trainers.basic import BasicTrainer

TRAINER_SETTINGS = ("task", "resolution", "num_frames", "train_batch_size", "guidance_loss_scale", "preservation_share")


def describe(
    config: RunConfig, step: int, trainers: Sequence[BasicTrainer] = (), adapter: str | None = None
) -> dict[str, Any]:
    """Build an export's metadata. With the `trainers`, it counts the clips of each trigger word.

    The file of one `adapter` gets that one's rank, and the trigger words of the trainers that train it.
    """
    own = [cfg for cfg in config.trainers if adapter is None or adapter in (cfg.attn_config.adapters or ())]
    words = sorted({word for cfg in own for word in cfg.trigger_words()})
    kept = [trainer for trainer in config.trainers if not config.trains_helper(trainer)]
    counts = Counter[str]()
    for trainer in trainers:
        if any(trainer.cfg is cfg for cfg in own):
            named = trainer.cfg.trigger_words()
            shown = {
                (item.file, word) for item in trainer.survey.train for word in words_shown(item.captions[0], named)
            }
            counts.update(sorted(word for _, word in shown))
    loras = config.exported_adapters()
    lora = loras.get(adapter or next(iter(loras), ""))
    training = {
        **({"rank": lora.rank, "alpha": lora.alpha or lora.rank} if lora else {}),
        "learning_rate": config.optimizer.learning_rate,
        "optimizer": config.optimizer.name,
        "lr_scheduler": config.optimizer.lr_scheduler,
        "gradient_accumulation_steps": config.gradient_accumulation_steps,
        "seed": config.seed,
        "trainers": {trainer.name: settings_of(trainer) for trainer in kept if trainer in own},
    }
    about = {
        "version": __version__,
        "base": without_folders(config.pretrained_model_name_or_path),
        "transformer": without_folders(config.transformer_path),
        "partition": config.partition,
        "step": step,
        "trigger_words": words,
        "training": training,
        "attn_configs": {trainer.name: map_values(trainer.attn_config.to_dict(), without_folders) for trainer in kept},
    }
    return about | ({"trigger_counts": dict(+counts)} if +counts else {})


def settings_of(trainer: Any) -> dict[str, Any]:
    settings = {key: value for key in TRAINER_SETTINGS if (value := getattr(trainer, key, None)) is not None}
    return settings | ({"learning_rate": trainer.optimizer.learning_rate} if trainer.optimizer else {})


def without_folders(value: Any, _: object = None) -> Any:
    return PureWindowsPath(value).name if isinstance(value, str) and is_absolute(value) else value  # either slash
