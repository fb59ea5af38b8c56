"""Fine-tune MiniMax H3. Names load on first use, so that importing the package does not import torch."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from h3core.compat import moved

if TYPE_CHECKING:
    from h3core.data.dataset import Sample
    from h3core.engine.bundling.bundle import bundle
    from h3core.engine.compare import compare
    from h3core.engine.config import RunConfig, load_config
    from h3core.engine.loop import Progress
    from h3core.engine.results import export
    from h3core.engine.run import TrainResult, preprocess, train
    from h3core.engine.sample import evaluate, sample
    from h3core.engine.sweep import SweepResult, sweep
    from h3core.errors import CheckpointError, ConfigError, DataError, H3Error, ProcessorError, TrainingError
    from h3core.media.clip import Clip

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
    "SweepResult",
    "TrainResult",
    "TrainingError",
    "__version__",
    "bundle",
    "compare",
    "evaluate",
    "export",
    "load_config",
    "preprocess",
    "sample",
    "sweep",
    "train",
]

# A checkout without symlinks (Windows) has `trainers/` and the others only beside this package.
_here = Path(__file__).parent
if not (_here / "trainers").is_dir():
    __path__.append(str(_here.parent))

moved.install()

_MODULES = {
    "errors": ("CheckpointError", "ConfigError", "DataError", "H3Error", "ProcessorError", "TrainingError"),
    "data.dataset": ("Sample",),
    "media.clip": ("Clip",),
    "engine.config": ("RunConfig", "load_config"),
    "engine.loop": ("Progress",),
    "engine.results": ("export",),
    "engine.sample": ("evaluate", "sample"),
    "engine.compare": ("compare",),
    "engine.sweep": ("SweepResult", "sweep"),
    "engine.bundling.bundle": ("bundle",),
    "engine.run": ("TrainResult", "preprocess", "train"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"h3core.{module}"), name)
    raise AttributeError(f"module 'h3core' has no attribute {name!r}")
