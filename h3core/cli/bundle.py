"""h3core bundle: write one folder from which another machine can train a run."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from h3core.engine.bundling.bundle import bundle
from h3core.errors import ConfigError


def run(args: argparse.Namespace) -> int:
    words = [*args.overrides, args.destination]  # overrides may stand on both sides of DEST
    folders = [word for word in words if "=" not in word] or words[-1:]
    if len(folders) > 1:
        raise ConfigError("", f"Give one folder to write, not {' and '.join(folders)}.")
    config = bundle(args.config, folders[0], [word for word in words if word != folders[0]])
    size = sum(file.stat().st_size for file in config.parent.rglob("*") if file.is_file())
    print(f"Wrote {config.parent} ({size / 2**20:,.1f} MiB). Copy it to the other machine, and run there:")
    print(" ", shlex.join(["h3core", "train", "--config", Path(config.parent.name, config.name).as_posix()]))
    return 0
