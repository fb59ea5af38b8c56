"""h3core convert"""

from __future__ import annotations

import argparse
from pathlib import Path

from h3core.weights.convert import convert
from h3core.weights.hub import locate


def run(args: argparse.Namespace) -> int:
    convert(locate(args.source), Path(args.destination), args.to, args.qkv, [locate(name) for name in args.merge])
    print(f"Wrote {args.destination}.")
    return 0
