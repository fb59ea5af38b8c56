"""h3core init"""

from __future__ import annotations

import argparse
import math
import re
import shlex
from importlib.resources import files
from pathlib import Path

import yaml

from h3core.errors import ConfigError, suggest


def recipes() -> dict[str, str]:
    found = (file for file in files("h3core.configs").iterdir() if file.name.endswith(".yaml"))
    return dict(sorted((file.name.removesuffix(".yaml"), file.read_text(encoding="utf-8")) for file in found))


def run(args: argparse.Namespace) -> int:
    known, output = recipes(), Path(args.output)
    if args.list:
        for name, text in known.items():
            print(f"{name:<18}{text.splitlines()[0].removeprefix('# ')}")
        return 0
    if args.recipe not in known:
        raise ConfigError("--recipe", f"unknown recipe {args.recipe!r}. {suggest(args.recipe, known)}")
    if output.exists():
        raise ConfigError("--output", f"{output} exists. Choose another name.")
    text = known[args.recipe]
    if args.dataset is not None:
        if not Path(args.dataset).exists():
            raise ConfigError("", f"{args.dataset} does not exist. Give a folder of clips, or a manifest.")
        text = with_value(text, "dataset_name", args.dataset)
    if args.model is not None:
        text = with_value(text, "pretrained_model_name_or_path", args.model)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(text, encoding="utf-8")
    print(f"Wrote {output}. Read it through and write your own validation prompts; then:")
    for command in ("check", "train"):
        print(" ", shlex.join(["h3core", command, "--config", str(output)]))
    return 0


def with_value(text: str, key: str, value: str) -> str:
    """Set the first `key`. It is done on the text, since reading the YAML would lose its comments."""
    quoted = yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).strip()
    return re.sub(rf"^( *{key}: )\S+", lambda match: match[1] + quoted, text, count=1, flags=re.MULTILINE)
