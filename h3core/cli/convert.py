"""h3core convert: write a LoRA or a transformer in the format of diffusers or ComfyUI."""

from __future__ import annotations

import argparse
from pathlib import Path

from h3core.weights.convert import convert
from h3core.weights.hub import locate
from h3core.weights.lora_file import FILE_DTYPES
from h3core.weights.stored_lora import Strength


def run(args: argparse.Namespace) -> int:
    merge = [locate(name) for name in args.merge]
    own, *of_merged = (Strength(**args.strengths.get(count, {})) for count in range(len(merge) + 1))
    source, dtype = locate(args.source), FILE_DTYPES.get(args.dtype)
    convert(source, Path(args.destination), args.to, args.qkv, merge, args.lora_qkv, own, of_merged, dtype)
    print(f"Wrote {args.destination}.")
    return 0
