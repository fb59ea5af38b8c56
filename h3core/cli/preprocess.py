"""h3core preprocess: fill the latent cache without training."""

from __future__ import annotations

import argparse

from h3core.engine.run import preprocess


def run(args: argparse.Namespace) -> int:
    print(f"The cache in {preprocess(args.config, args.overrides, fastvideo_dir=args.fastvideo)} is complete.")
    if args.fastvideo:
        print(f"The Parquet files for FastVideo are in {args.fastvideo}.")
    return 0
