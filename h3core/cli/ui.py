"""h3core ui: open a page in the browser for the datasets and runs in a folder."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from h3core.cli.extras import require_extra
from h3core.errors import ConfigError


def run(args: argparse.Namespace) -> int:
    require_extra("ui", "flask")
    if not (root := Path(args.folder).expanduser().resolve()).is_dir():
        raise ConfigError("", f"{root} is not a folder. Give the one for your datasets and runs, or create it.")
    environment = dict(os.environ)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the server itself must take none of the card's memory
    os.chdir(root)  # the paths in configs start here
    from h3core.ui.app import serve

    serve(root, environment, args.host, args.port, args.allow_host, opens_browser=not args.no_browser)
    return 0
