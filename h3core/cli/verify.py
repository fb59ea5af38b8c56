"""h3core verify: check h3core against a checkpoint, and print a report."""

from __future__ import annotations

import argparse
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from h3core import __version__
from h3core.device import GIB
from h3core.engine.verification import Finding, verify

LIBRARIES = ("torch", "diffusers", "transformers", "peft", "accelerate")


def run(args: argparse.Namespace) -> int:
    flags = {"transformer_path": args.transformer_path, "memory.budget_gib": args.budget_gib}
    flags |= {"trainers.0.resolution": args.resolution, "trainers.0.num_frames": args.frames}
    overrides = [f"{key}={value}" for key, value in flags.items() if value is not None]
    with tempfile.TemporaryDirectory(prefix="h3core-verify-", ignore_cleanup_errors=True) as folder:
        findings = verify(args.model, Path(folder), [*overrides, *args.overrides])
    print(report(findings, args))
    return int(any(finding.passed is False for finding in findings))


def report(findings: list[Finding], args: argparse.Namespace) -> str:
    """Format the findings. People paste the report in public, so a local path shows only its last part."""
    names = (Path(name).name if Path(name).exists() else name for name in (args.model, args.transformer_path) if name)
    device = "CPU"
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        device = f"{card.name}, {card.total_memory / GIB:.0f} GiB, CUDA {torch.version.cuda}"
    lines = [
        f"h3core {__version__} verify: {', '.join(names)}",
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}, {device}",
        ", ".join(f"{name} {version(name)}" for name in LIBRARIES),
    ]
    marks = {True: "ok", False: "FAILED", None: "skipped"}
    return "\n".join(lines + [f"{marks[f.passed]:<8}{f.check:<10}{f.detail}" for f in findings])
