"""Parse the arguments, run a command, and turn its errors into a message and an exit code."""

from __future__ import annotations

import argparse
import importlib
import io
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from h3core import __version__
from h3core.errors import ConfigError, DataError, H3Error

INPUT_LOGGERS = ("h3core.config.", "h3core.data.", "h3core.weights.", "h3core.engine.base_model")


class LoraStrength(argparse.Action):
    """Stores its value by the number of LoRAs before it on the command line: `strengths[1]` is the first LoRA's."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        count = len(namespace.lora if "lora" in namespace else namespace.merge)
        own, key = namespace.strengths.get(count, {}), self.option_strings[0].removeprefix("--lora-")
        if key in own:
            parser.error(f"{flag} is given twice for one LoRA. Put it once after each LoRA file.")
        namespace.strengths = namespace.strengths | {count: own | {key: value}}


class GuideFrame(argparse.Action):
    """Gives its value to the `--guide` before it."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if not namespace.guides or not isinstance(namespace.guides[-1], str):
            parser.error(f"put {flag} after the --guide that it belongs to, once.")
        namespace.guides[-1] = {"path": namespace.guides[-1], "frame": value}


def step_argument(text: str) -> int | str:
    if text.strip() == "best":
        return "best"
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number or 'best', got {text!r}") from None


def steps_argument(text: str) -> list[int | str]:
    return [step_argument(part) for part in text.split(",")]


def scales_argument(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 0.5,1, got {text!r}") from None


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="h3core", description="Fine-tune MiniMax H3.")
    parser.add_argument("--version", action="version", version=f"h3core {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, about: str, config: bool | None = True) -> argparse.ArgumentParser:
        """Add a command. `config` says whether --config is required; None leaves that option out."""
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        if config is not None:
            merging = "the run's YAML file; several are merged in order"
            command.add_argument("--config", action="append", required=config, metavar="FILE", help=merging)
            changing = "change one config key, as in trainers.0.data.num_frames=39"
            command.add_argument("overrides", nargs="*", metavar="key=value", help=changing)
        return command

    prepare = add("prepare", "Cut and caption raw videos, photos and sound, and write a manifest.", None)
    prepare.add_argument("source", metavar="SOURCE", help="the folder with your footage; it is not changed")
    prepare.add_argument("destination", metavar="DEST", help="the folder for metadata.jsonl and clips.html")
    prepare.add_argument("--trigger", metavar="WORD", help="the subject's name in captions; its looks are left out")
    prepare.add_argument("--frames", type=int, default=124, help="most frames in a clip, 17n + 5; default: %(default)s")
    prepare.add_argument("--language", metavar="NAME", help="the language of all speech; default: detected per clip")
    prepare.add_argument("--style", default="Live-action", help="the first words of a caption; default: %(default)s")
    model: dict[str, Any] = {"metavar": "MODEL", "help": "a hub id or a folder; default: %(default)s"}
    prepare.add_argument("--speech-model", default="openai/whisper-large-v3", **model)
    describing = prepare.add_mutually_exclusive_group()
    describing.add_argument("--describe-model", default="Qwen/Qwen3-VL-4B-Instruct", **model)
    describing.add_argument("--no-describe", action="store_true", help="do not describe the pictures with a model")

    init = add("init", "Write a starting config from a recipe.", None)
    init.add_argument("dataset", nargs="?", metavar="CLIPS", help="a folder of clips and stills, or a manifest")
    init.add_argument("--recipe", default="audio_video_lora", help="the recipe to start from; default: %(default)s")
    init.add_argument("--model", help="a hub id or a folder to use instead of the recipe's model")
    init.add_argument("--comfyui", metavar="DIR", help="ComfyUI's folder: use its H3 files instead of downloading")
    init.add_argument("--trigger", metavar="WORD", help="the word that you will put in prompts to get what is trained")
    init.add_argument("--hours", type=float, help="take shortcuts, the safest first, until the run ends in this time")
    init.add_argument("--gpu", metavar="CARD", help="the card for --hours: rtx4090, h100, ...; default: the one here")
    init.add_argument("--output", metavar="FILE", default="run.yaml", help="the config to write; default: %(default)s")
    init.add_argument("--list", action="store_true", help="list the recipes, and stop")
    add("train", "Train, or resume the run in output_dir.")

    preprocess = add("preprocess", "Fill the latent cache, and stop.")
    preprocess.add_argument("--fastvideo", metavar="DIR", help="also write the samples as FastVideo's Parquet")

    check = add("check", "List the data as it will be trained, and check the config. Needs no weights.")
    form = check.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON and nothing else")
    form.add_argument("--summary", action="store_true", help="print the totals and the warnings, not every item")
    check.add_argument("--preview", metavar="DIR", help="write each item's exact frames and sound as MP4")

    cache = add("cache", "Show the latent cache's size by kind and dataset, and remove what is no longer used.", None)
    keeping = "the configs that you still use; list the entries that they do not need"
    cache.add_argument("--keep", nargs="+", action="extend", default=[], metavar="CONFIG", help=keeping)
    cache.add_argument("--delete", action="store_true", help="remove the entries that the --keep configs do not use")
    cache.add_argument("--cache-dir", metavar="DIR", help="default: the configs' cache_dir, or else the usual folder")

    plan = add("plan", "Show the settings and memory of a run, or of a rank-32 LoRA. Needs no weights or GPU.", False)
    plan.add_argument("--resolution", metavar="HxW", help="the height and width to plan for")
    plan.add_argument("--frames", type=int, help="the number of frames to plan for")
    plan.add_argument("--text-rows", type=int, default=256, help="tokens in the caption; default: %(default)s")
    plan.add_argument("--gpu", metavar="CARD", help="plan for this card's memory and speed: rtx4090, h100, ...")
    for command in (init, plan):
        command.add_argument("--ram-gb", type=float, metavar="GB", help="the RAM of the machine that --gpu describes")
    plan.add_argument("--budget-gib", type=float, help="GPU memory for tensors; the card needs about 8%% more")
    plan.add_argument("--host-budget-gib", type=float, help="the host memory (RAM) that the run may use")
    plan.add_argument("--keep", choices=["auto", "inputs", "attention", "all"], help="sets memory.keep")
    plan.add_argument("--json", action="store_true", help="print JSON and nothing else")

    sample = add("sample", "Sample from a run's result: `h3core sample runs/my-lora`, or give its --config.", False)
    sample.add_argument("--prompt", action="append", default=[], help="replaces the validation prompts; repeatable")
    sample.add_argument("--first-frame", metavar="IMAGE", help="start each sample from this image")
    sample.add_argument("--last-frame", metavar="IMAGE", help="end each sample on this image")
    ordered = "a reference image, video or sound; repeat it for several, in order"
    sample.add_argument("--reference", action="append", dest="references", metavar="FILE", help=ordered)
    sample.add_argument("--edit", metavar="CLIP", help="invert this clip, then sample it again with each prompt")
    sample.add_argument("--source-prompt", metavar="TEXT", help="what CLIP shows; default: the .txt file beside it")
    sample.add_argument("--strength", type=float, help="the share of the steps to invert CLIP by; default: 0.7")
    guide = "a video, picture or sound that lies at the sample's own positions; repeatable"
    sample.add_argument("--guide", action="append", dest="guides", metavar="FILE", help=guide)
    frame = "the frame at which the --guide before it starts; below 0 it counts from the end; default: 0"
    sample.add_argument("--guide-frame", type=int, action=GuideFrame, metavar="N", help=frame)
    sample.add_argument("--extend", metavar="CLIP", help="continue this clip: each sample starts with its last frames")
    sample.add_argument("--extend-frames", type=int, metavar="N", help="how many of them: 17n + 5; default: 22")
    sample.add_argument("--inpaint", metavar="CLIP", help="generate only the white area of --mask in this clip")
    sample.add_argument("--mask", metavar="FILE", help="a picture or video that is white where to generate")
    sample.add_argument("--audio", metavar="FILE", help="give this sound, and generate the picture")
    sample.add_argument("--video", metavar="FILE", help="give this picture, and generate the sound")
    steps = "the step to sample: a number, best, or 0 for the base model; give 250,500,best to compare several"
    sample.add_argument("--step", type=steps_argument, metavar="N", help=steps)
    sample.add_argument(
        "--lora", action="append", default=[], metavar="FILE", help="add a LoRA in any supported format"
    )
    spacing = sample.add_mutually_exclusive_group()
    spacing.add_argument("--passes", type=int, metavar="N", help="sample in N evenly spaced steps, one pass each")
    levels = "the base noise level of each pass, from 1 down, as in 1,0.75,0.5,0.25"
    spacing.add_argument("--levels", type=scales_argument, metavar="X,...", help=levels)
    for stream in ("video", "audio"):
        shift = f"the shift of the {stream}'s noise levels; default: validation's"
        sample.add_argument(f"--{stream}-shift", type=float, metavar="X", help=shift)
    kind = "renoise adds fresh noise to the predicted clean latents in each step; default: validation's"
    sample.add_argument("--step-kind", choices=["euler", "renoise"], help=kind)
    sample.add_argument("--output", metavar="DIR", help="default: a new folder in the run's samples/")

    export = add("export", "Export an earlier step of a run, such as a checkpoint of a full fine-tune.", None)
    export.add_argument("run", metavar="RUN", help="the folder of a run, or its config")
    export.add_argument("--step", type=step_argument, required=True, metavar="N", help="a step, or best")
    export.add_argument("--output", metavar="DIR", help="default: exports/step-N in the run")

    convert = add("convert", "Convert a LoRA or a transformer. A transformer for diffusers is a folder.", None)
    convert.add_argument("source", metavar="SOURCE")
    convert.add_argument("destination", metavar="DEST")
    convert.add_argument("--to", required=True, choices=["diffusers", "comfyui"])
    convert.add_argument("--qkv", choices=["stacked", "interleaved"], help="the source's QKV order, if it is unusual")
    convert.add_argument("--merge", action="append", default=[], metavar="LORA", help="merge it into the transformer")
    strength: dict[str, Any] = {"action": LoraStrength, "dest": "strengths", "default": {}, "metavar": "X"}
    scales = "the strength of the --lora before it, or else of the run's LoRA; for that one, 0.5,1 compares two"
    sample.add_argument("--lora-scale", type=scales_argument, help=scales, **strength)
    convert.add_argument("--lora-scale", type=float, help="the strength of the LoRA before it", **strength)
    for command in (sample, convert):
        command.add_argument("--lora-alpha", type=float, help="that LoRA's alpha, if its file has none", **strength)
        command.add_argument("--lora-qkv", choices=["stacked", "interleaved"], help="the LoRAs' QKV order, if unusual")

    verify = add("verify", "Check h3core against a checkpoint on this machine, and print a report.", None)
    verify.add_argument("model", metavar="MODEL", help="a hub id, a folder, or mini")
    verify.add_argument("overrides", nargs="*", metavar="key=value", help="set a key, as in memory.quantize=nf4")
    verify.add_argument("--transformer-path", metavar="FILE", help="a transformer to check instead of the model's")
    verify.add_argument("--resolution", metavar="HxW", help="the height and width to test at; default: 512 for H3")
    verify.add_argument("--frames", type=int, help="the number of frames to test with; default: 22")
    verify.add_argument("--budget-gib", type=float, help="the GPU memory that tensors may use")
    demo = add("demo", "Teach the miniature H3 a new concept, on the CPU and offline.", None)
    demo.add_argument("--output", metavar="DIR", default="h3core-demo", help="the new folder; default: %(default)s")
    return parser


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)  # overrides may stand on both sides of a flag
    if any(word.startswith("-") or not hasattr(args, "overrides") for word in rest):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.overrides = [*getattr(args, "overrides", []), *rest]
    if len(getattr(args, "config", None) or ()) == 1:
        (args.config,) = args.config
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The result is 0, 2 for a bad config or data, 1 for other failures, or 128 + n after signal n."""
    args = parse_arguments(argv)
    prepare_process()
    try:
        return int(importlib.import_module(f"h3core.cli.{args.command}").run(args))
    except H3Error as error:
        bad_input = isinstance(error, ConfigError | DataError)
        if not bad_input and error.__cause__ and not isinstance(error.__cause__, H3Error | OSError):
            traceback.print_exception(error.__cause__)
        print(f"error: {error}", file=sys.stderr)
        return 2 if bad_input else 1
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def prepare_process() -> None:
    from h3core.reporting.console import AboveBars, is_first_process

    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for `package.module:Class`, as under `python -m`
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names that a Windows console cannot show
    logger = logging.getLogger("h3core")
    logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    if not logger.handlers:
        logger.addHandler(AboveBars())
    for handler in logger.handlers:
        if isinstance(handler, AboveBars):
            handler.filters = [SaidOnce()]


class SaidOnce(logging.Filter):
    """Drops a repeated message about the input. Two trainers may read one folder, and two stages one file."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith(INPUT_LOGGERS):
            return True
        is_new = record.getMessage() not in self.said
        self.said.add(record.getMessage())
        return is_new
