"""Fine-tune MiniMax H3. Names load on first use, so that importing the package does not import torch."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from h3core.data.dataset import Sample
    from h3core.errors import CheckpointError, ConfigError, DataError, H3Error, ProcessorError, TrainingError
    from h3core.media.clip import Clip
    from h3core.trainers import Progress, RunConfig, TrainResult, load_config, preprocess, sample, train

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "Clip",
    "ConfigError",
    "DataError",
    "H3Error",
    "ProcessorError",
    "Progress",
    "RunConfig",
    "Sample",
    "TrainResult",
    "TrainingError",
    "__version__",
    "load_config",
    "preprocess",
    "sample",
    "train",
]

# A checkout without symlinks (Windows) has `trainers/` and the others only beside this package.
_here = Path(__file__).parent
if not (_here / "trainers").is_dir():
    __path__.append(str(_here.parent))


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'h3core' has no attribute {name!r}")
    homes = {"Clip": "media.clip", "Sample": "data.dataset"}
    home = "errors" if name.endswith("Error") else homes.get(name, "trainers")
    return getattr(importlib.import_module(f"h3core.{home}"), name)
