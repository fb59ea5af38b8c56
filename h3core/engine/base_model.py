"""Where a run's base weights come from: the checkpoint, and the files that stand in for its components."""

from __future__ import annotations

from h3core.engine.config import RunConfig
from h3core.weights.pretrained import Pretrained, dimensions_of


def open_base(config: RunConfig, *, dimensions_only: bool = False) -> Pretrained:
    """The base model, of which only configs and headers have been read.

    With `dimensions_only`, for commands that need no weights, a base that is out of reach counts as the released one.
    """
    open_model = dimensions_of if dimensions_only else Pretrained
    return open_model(config.pretrained_model_name_or_path, config.partition)
