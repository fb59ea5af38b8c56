"""Check that the optional packages of a command are installed."""

from __future__ import annotations

import importlib.util

from h3core.errors import ConfigError


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise ConfigError(
            "", f'This command needs more packages. In h3core\'s folder, run: pip install -e ".[{extra}]"'
        )
