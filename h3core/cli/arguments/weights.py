"""The arguments of the commands that work on files of weights."""

from __future__ import annotations

from typing import Any

from h3core.cli.arguments.common import QKV_ORDERS, add_command, add_strengths


def add_convert(commands: Any) -> None:
    convert = add_command(
        commands, "convert", "Convert a LoRA or a transformer. A transformer for diffusers is a folder.", None
    )
    convert.add_argument("source", metavar="SOURCE")
    convert.add_argument("destination", metavar="DEST")
    convert.add_argument("--to", required=True, choices=["diffusers", "comfyui"])
    convert.add_argument("--qkv", choices=QKV_ORDERS, help="the source's QKV order, if it is unusual")
    convert.add_argument("--merge", action="append", default=[], metavar="LORA", help="merge it into the transformer")
    add_strengths(convert, float, "the strength of the LoRA before it")


def add_verify(commands: Any) -> None:
    verify = add_command(
        commands, "verify", "Check h3core against a checkpoint on this machine, and print a report.", None
    )
    verify.add_argument("model", metavar="MODEL", help="a hub id, a folder, or mini")
    verify.add_argument("overrides", nargs="*", metavar="key=value", help="set a key, as in memory.quantize=nf4")
    verify.add_argument("--transformer-path", metavar="FILE", help="a transformer to check instead of the model's")
    verify.add_argument("--resolution", metavar="HxW", help="the height and width to test at; default: 512 for H3")
    verify.add_argument("--frames", type=int, help="the number of frames to test with; default: 22")
    verify.add_argument("--budget-gib", type=float, help="the GPU memory that tensors may use")
