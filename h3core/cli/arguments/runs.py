"""The arguments of the commands that set up and start a run."""

from __future__ import annotations

import argparse
from typing import Any

from h3core.cli.arguments.common import add_command


def add_ram(command: argparse.ArgumentParser) -> None:
    command.add_argument("--ram-gb", type=float, metavar="GB", help="the RAM of the machine that --gpu describes")


def add_init(commands: Any) -> None:
    init = add_command(commands, "init", "Write a starting config from a recipe.", None)
    init.add_argument("dataset", nargs="?", metavar="CLIPS", help="a folder of clips and stills, or a manifest")
    init.add_argument("--recipe", default="audio_video_lora", help="the recipe to start from; default: %(default)s")
    init.add_argument("--model", help="a hub id or a folder to use instead of the recipe's model")
    init.add_argument("--comfyui", metavar="DIR", help="ComfyUI's folder: use its H3 files instead of downloading")
    init.add_argument(
        "--trigger",
        action="append",
        metavar="WORD",
        help="the word that you will put in prompts to get what is trained; repeat it for several subjects",
    )
    init.add_argument("--hours", type=float, help="take shortcuts, the safest first, until the run ends in this time")
    init.add_argument("--gpu", metavar="CARD", help="the card for --hours: rtx4090, h100, ...; default: the one here")
    init.add_argument("--output", metavar="FILE", default="run.yaml", help="the config to write; default: %(default)s")
    init.add_argument("--output-dir", metavar="DIR", help="the run's folder; default: the recipe's")
    init.add_argument("--json", action="store_true", help="print the config's path and the notes as JSON")
    init.add_argument("--list", action="store_true", help="list the recipes, and stop")
    add_ram(init)


def add_train(commands: Any) -> None:
    train = add_command(commands, "train", "Train, or resume the run in output_dir.")
    sweep = "train each value in a folder of its own under output_dir, and compare them; repeat it for a grid"
    train.add_argument("--sweep", action="append", default=[], metavar="KEY=A,B,C", help=sweep)


def add_bundle(commands: Any) -> None:
    bundle = add_command(commands, "bundle", "Write one folder from which another machine can train a run.")
    bundle.add_argument("destination", metavar="DEST", help="the new folder")


def add_plan(commands: Any) -> None:
    plan = add_command(
        commands, "plan", "Show the settings and memory of a run, or of a rank-32 LoRA. Needs no weights or GPU.", False
    )
    plan.add_argument("--resolution", metavar="HxW", help="the height and width to plan for")
    plan.add_argument("--frames", type=int, help="the number of frames to plan for")
    plan.add_argument("--text-rows", type=int, default=256, help="tokens in the caption; default: %(default)s")
    plan.add_argument("--gpu", metavar="CARD", help="plan for this card's memory and speed: rtx4090, h100, ...")
    add_ram(plan)
    plan.add_argument("--budget-gib", type=float, help="GPU memory for tensors; the card needs about 8%% more")
    plan.add_argument("--host-budget-gib", type=float, help="the host memory (RAM) that the run may use")
    plan.add_argument("--keep", choices=["auto", "inputs", "attention", "all"], help="sets memory.keep")
    plan.add_argument("--json", action="store_true", help="print JSON and nothing else")


def add_ui(commands: Any) -> None:
    ui = add_command(commands, "ui", "Open a page in the browser, for the datasets and runs in a folder.", None)
    ui.add_argument("folder", nargs="?", default=".", metavar="FOLDER", help="default: the working folder")
    ui.add_argument("--port", type=int, metavar="N", help="default: 8733, or any other if that is taken")
    ui.add_argument("--no-browser", action="store_true", help="only print the page's address")
    address = "the address to listen on, such as 0.0.0.0 on a rented machine; default: this machine alone"
    ui.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help=address)
    names = "a name by which the page is reached, such as a proxy's; repeatable"
    ui.add_argument("--allow-host", action="append", default=[], metavar="NAME", help=names)


def add_demo(commands: Any) -> None:
    demo = add_command(commands, "demo", "Teach the miniature H3 a new concept, on the CPU and offline.", None)
    demo.add_argument("--output", metavar="DIR", default="h3core-demo", help="the new folder; default: %(default)s")
