"""Where a tool writes its LoRA."""

from __future__ import annotations

import os
from pathlib import Path

from h3core.errors import ConfigError


def check_new_file(destination: Path) -> None:
    check_absent(destination)
    if destination.suffix != ".safetensors":
        raise ConfigError("", f"{destination} must be the name of a .safetensors file.")


def check_absent(destination: Path) -> None:
    if os.path.lexists(destination):
        raise ConfigError("", f"{destination} exists already. Choose another destination.")
