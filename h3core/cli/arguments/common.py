"""What the arguments of several commands share."""

from __future__ import annotations

import argparse
from typing import Any

QKV_ORDERS = ["stacked", "interleaved"]


def add_command(commands: Any, name: str, about: str, config: bool | None = True) -> argparse.ArgumentParser:
    """Add a command. `config` says whether --config is required; None leaves that option out."""
    command: argparse.ArgumentParser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
    if config is not None:
        merging = "the run's YAML file; several are merged in order"
        command.add_argument("--config", action="append", required=config, metavar="FILE", help=merging)
        changing = "change one config key, as in trainers.0.data.num_frames=39"
        command.add_argument("overrides", nargs="*", metavar="key=value", help=changing)
    return command


class LoraStrength(argparse.Action):
    """Stores its value by the number of LoRAs before it on the command line: `strengths[1]` is the first LoRA's."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        count = len(namespace.lora if "lora" in namespace else namespace.merge)
        own, key = namespace.strengths.get(count, {}), self.option_strings[0].removeprefix("--lora-")
        if key in own:
            parser.error(f"{flag} is given twice for one LoRA. Put it once after each LoRA file.")
        namespace.strengths = namespace.strengths | {count: own | {key: value}}


def add_strengths(command: argparse.ArgumentParser, scale_type: Any, about_scale: str) -> None:
    """Add the flags that say how to read the LoRA before them."""
    strength: dict[str, Any] = {"action": LoraStrength, "dest": "strengths", "default": {}, "metavar": "X"}
    command.add_argument("--lora-scale", type=scale_type, help=about_scale, **strength)
    command.add_argument("--lora-alpha", type=float, help="that LoRA's alpha, if its file has none", **strength)
    command.add_argument("--lora-qkv", choices=QKV_ORDERS, help="the LoRAs' QKV order, if unusual")


def numbers_argument(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 0.5,1, got {text!r}") from None
