"""The arguments of the commands that work on files of weights."""

from __future__ import annotations

import argparse
from typing import Any

from h3core.cli.arguments.common import QKV_ORDERS, add_command, add_strengths, numbers_argument

LONG_DTYPE_NAMES = {"fp32": "float32", "bfloat16": "bf16", "float16": "fp16"}


def add_dtype(command: argparse.ArgumentParser, default: str, about: str = "the dtype to write") -> None:
    def short_name(name: str) -> str:
        return LONG_DTYPE_NAMES.get(name, name)

    about = f"{about}; default: {default}"
    command.add_argument("--dtype", type=short_name, choices=list(LONG_DTYPE_NAMES.values()), help=about)


def add_convert(commands: Any) -> None:
    convert = add_command(
        commands, "convert", "Convert a LoRA or a transformer. A transformer for diffusers is a folder.", None
    )
    convert.add_argument("source", metavar="SOURCE")
    convert.add_argument("destination", metavar="DEST")
    convert.add_argument("--to", required=True, choices=["diffusers", "comfyui"])
    convert.add_argument("--qkv", choices=QKV_ORDERS, help="the source's QKV order, if it is unusual")
    convert.add_argument("--merge", action="append", default=[], metavar="LORA", help="merge it into the transformer")
    add_dtype(convert, "float32 for a LoRA, and a transformer's own; its float32 and quantised layers always stay")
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


def alphas_argument(text: str) -> list[float | None]:
    return [None if part.strip() == "own" else numbers_argument(part)[0] for part in text.split(",")]


def add_lora(commands: Any) -> None:
    lora = add_command(commands, "lora", "Inspect, resize or merge LoRAs, or extract one from a full fine-tune.", None)
    tools = lora.add_subparsers(dest="tool", required=True, metavar="TOOL")
    any_lora = "a LoRA in any supported format: a file, a run's or peft's folder, or owner/repo/path on the hub"

    inspect = add_command(tools, "inspect", "Show a LoRA's format, ranks, layers, strength and trigger words.", None)
    inspect.add_argument("file", metavar="FILE", help=any_lora)
    inspect.add_argument("--json", action="store_true", help="print JSON and nothing else")
    add_dtype(inspect, "none", "also show the size and the rounding error that it would have in this dtype")

    resize = add_command(tools, "resize", "Write a LoRA with a lower rank, in its own format.", None)
    resize.add_argument("file", metavar="FILE", help=any_lora)
    add_dtype(resize, "the file's own")

    merge = add_command(tools, "merge", "Add LoRAs up into one, exactly or down to a rank.", None)
    merge.add_argument("files", nargs="+", metavar="FILE", help=any_lora)
    strengths = "one for each FILE, as in 1,0.5; write --strengths=-1,1 if the first is negative; default: all 1"
    merge.add_argument("--strengths", type=numbers_argument, metavar="X,...", help=strengths)
    alphas = "one for each FILE, as in own,8, where a file states no alpha or a wrong one"
    merge.add_argument("--lora-alpha", type=alphas_argument, metavar="X,...", help=alphas)
    merge.add_argument("--lora-qkv", choices=QKV_ORDERS, help="the LoRAs' QKV order, if unusual")

    extract = add_command(tools, "extract", "Turn the change that a full fine-tune made into a LoRA.", None)
    extract.add_argument(
        "tuned", metavar="TUNED", help="the fine-tune: a run's folder, or a transformer's folder or file"
    )
    extract.add_argument("base", metavar="BASE", help="what it started from: a checkpoint, or a transformer")
    layers = "only the layers that match this pattern, such as attn or ff; repeatable; default: all that changed"
    extract.add_argument("--layers", action="append", default=[], metavar="PATTERN", help=layers)
    extract.add_argument("--qkv", choices=QKV_ORDERS, help="the QKV order of ComfyUI's or MiniMax's files, if unusual")

    for tool in (inspect, resize):
        tool.add_argument("--lora-alpha", type=float, metavar="X", help="the LoRA's alpha, if its file has none")
    for tool in (resize, merge, extract):
        tool.add_argument("destination", metavar="DEST", help="the .safetensors file to write")
        tool.add_argument("--rank", type=int, metavar="N", help="the highest rank that a layer keeps")
        energy = "the share of each layer's energy (its squared singular values) to keep, as in 0.95"
        tool.add_argument("--energy", type=float, metavar="SHARE", help=energy)
    for tool, usual in ((merge, "comfyui if the first FILE has MiniMax's names"), (extract, "diffusers")):
        tool.add_argument("--to", choices=["diffusers", "comfyui"], help=f"the format to write; default: {usual}")
        add_dtype(tool, "float32")
