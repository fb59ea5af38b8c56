"""The arguments of the commands that prepare and look at data."""

from __future__ import annotations

from typing import Any

from h3core.cli.arguments.common import add_command


def add_prepare(commands: Any) -> None:
    prepare = add_command(
        commands, "prepare", "Cut and caption raw videos, photos and sound, and write a manifest.", None
    )
    prepare.add_argument("source", metavar="SOURCE", help="the folder with your footage; it is not changed")
    prepare.add_argument("destination", metavar="DEST", help="the folder for metadata.jsonl and clips.html")
    prepare.add_argument(
        "--trigger",
        action="append",
        metavar="WORD",
        help="the subject's name in captions; repeat it for several subjects, each in a folder of that name",
    )
    prepare.add_argument("--frames", type=int, default=124, help="most frames in a clip, 17n + 5; default: %(default)s")
    prepare.add_argument("--language", metavar="NAME", help="the language of all speech; default: detected per clip")
    prepare.add_argument("--style", default="Live-action", help="the first words of a caption; default: %(default)s")
    prepare.add_argument("--audio-track", type=int, metavar="N", help="the sound track to use where there are several")
    prepare.add_argument("--crop-bars", action="store_true", help="crop black bars, in the rows and not in the files")
    model: dict[str, Any] = {"metavar": "MODEL", "help": "a hub id or a folder; default: %(default)s"}
    prepare.add_argument("--speech-model", default="openai/whisper-large-v3", **model)
    describing = prepare.add_mutually_exclusive_group()
    describing.add_argument("--describe-model", default="Qwen/Qwen3-VL-4B-Instruct", **model)
    describing.add_argument("--no-describe", action="store_true", help="do not describe the pictures with a model")


def add_preprocess(commands: Any) -> None:
    preprocess = add_command(commands, "preprocess", "Fill the latent cache, and stop.")
    preprocess.add_argument("--fastvideo", metavar="DIR", help="also write the samples as FastVideo's Parquet")


def add_check(commands: Any) -> None:
    check = add_command(
        commands, "check", "List the data as it will be trained, and check the config. Needs no weights."
    )
    form = check.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON and nothing else")
    form.add_argument("--summary", action="store_true", help="print the totals and the warnings, not every item")
    check.add_argument("--preview", metavar="DIR", help="write each item's exact frames and sound as MP4")


def add_cache(commands: Any) -> None:
    cache = add_command(
        commands, "cache", "Show the latent cache's size by kind and dataset, and remove what is no longer used.", None
    )
    keeping = "the configs that you still use; list the entries that they do not need"
    cache.add_argument("--keep", nargs="+", action="extend", default=[], metavar="CONFIG", help=keeping)
    cache.add_argument("--delete", action="store_true", help="remove the entries that the --keep configs do not use")
    cache.add_argument("--cache-dir", metavar="DIR", help="default: the configs' cache_dir, or else the usual folder")
