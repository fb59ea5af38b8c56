"""The arguments of the commands that use a run's results."""

from __future__ import annotations

import argparse
from typing import Any

from h3core.cli.arguments.common import add_command, add_strengths, numbers_argument

PARTITIONS = ["fl2va", "ref2va", "transformer", "transformer_ref"]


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


def seeds_argument(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected whole numbers such as 1,2,3, got {text!r}") from None


def add_sample(commands: Any) -> None:
    about = "Sample from a run's result: `h3core sample runs/my-lora`, or give its --config."
    sample = add_command(commands, "sample", about, False)
    add_sampling(sample, "samples")
    partition = "play a LoRA on this one of H3's transformers; --reference chooses ref2va by itself"
    sample.add_argument("--partition", choices=PARTITIONS, help=partition)


def add_evaluate(commands: Any) -> None:
    about = "Sample from a run's result, and write its health metrics as JSON: `h3core evaluate runs/my-lora`."
    evaluate = add_command(commands, "evaluate", about, False)
    add_sampling(evaluate, "evaluations")
    evaluate.add_argument("--json", action="store_true", help="print the JSON instead of its path")


def add_sampling(sample: argparse.ArgumentParser, usual_folder: str) -> None:
    sample.add_argument("--prompt", action="append", default=[], help="replaces the validation prompts; repeatable")
    listed = "a YAML list in the form of validation_prompts, or a .txt file with a prompt on each line"
    sample.add_argument("--prompts", action="append", default=[], metavar="FILE", help=listed)
    seeds = "sample each prompt with this seed, or with each of 1,2,3; default: validation's"
    sample.add_argument("--seed", type=seeds_argument, action="extend", dest="seeds", metavar="N", help=seeds)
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
    steps = "the number of steps as diffusers counts them, with the final zero; default: validation's"
    spacing.add_argument("--inference-steps", type=int, metavar="N", help=steps)
    levels = "the base noise level of each pass, from 1 down, as in 1,0.75,0.5,0.25"
    spacing.add_argument("--levels", type=numbers_argument, metavar="X,...", help=levels)
    for stream in ("video", "audio"):
        shift = f"the shift of the {stream}'s noise levels; default: validation's"
        sample.add_argument(f"--{stream}-shift", type=float, metavar="X", help=shift)
    kind = "renoise adds fresh noise to the predicted clean latents in each step; default: validation's"
    sample.add_argument("--step-kind", choices=["euler", "renoise"], help=kind)
    sample.add_argument("--output", metavar="DIR", help=f"default: a new folder in the run's {usual_folder}/")
    scales = "the strength of the --lora before it, or else of the run's LoRA; for that one, 0.5,1 compares two"
    add_strengths(sample, numbers_argument, scales)


def add_export(commands: Any) -> None:
    export = add_command(commands, "export", "Export a step of a run, such as the best one, with its model card.", None)
    export.add_argument("run", metavar="RUN", help="the folder of a run, or its config")
    export.add_argument("--step", type=step_argument, required=True, metavar="N", help="a step, or best")
    export.add_argument("--output", metavar="DIR", help="default: a folder in the run")
    export.add_argument("--partition", choices=PARTITIONS, help="write a LoRA for this one of H3's transformers")


def add_compare(commands: Any) -> None:
    compare = add_command(commands, "compare", "Write one page with the settings, curves and samples of runs.", None)
    compare.add_argument("runs", nargs="+", metavar="RUN", help="the folder of a run, or a folder of runs")
    compare.add_argument("--output", metavar="FILE", default="compare.html", help="the page; default: %(default)s")
