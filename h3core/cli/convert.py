"""h3core convert"""

from __future__ import annotations

import argparse
from pathlib import Path

from h3core.weights.convert import convert
from h3core.weights.hub import locate


def run(args: argparse.Namespace) -> int:
    merge = [locate(name) for name in args.merge]
    convert(locate(args.source), Path(args.destination), args.to, args.qkv, merge, args.lora_qkv)
    print(f"Wrote {args.destination}.")
    return 0
