"""h3core prepare: cut and caption raw footage."""

from __future__ import annotations

import argparse
import math
import shlex
from pathlib import Path

from h3core.cli.extras import require_extra


def run(args: argparse.Namespace) -> int:
    require_extra("prepare", "scenedetect", "silero_vad", "webvtt")
    import huggingface_hub.utils
    import transformers

    from h3core.prepare.options import Options
    from h3core.prepare.rows import MANIFEST, times_of
    from h3core.prepare.run import prepare

    transformers.logging.set_verbosity_error()  # its advice is for those who call it
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.enable_progress_bars()  # which that turned off too
    describe_model = None if args.no_describe else args.describe_model
    models, words = (args.speech_model, describe_model), tuple(args.trigger or ())
    options = Options(args.frames, *models, words, args.language, args.style, args.audio_track, args.crop_bars)
    destination = Path(args.destination)
    result = prepare(Path(args.source), destination, options)

    clips = [end - start for start, end in map(times_of, result.rows) if end < math.inf]
    speaking = sum("<d>" in str(row.get("caption")) for row in result.rows)
    counts = f"{len(clips)} clips ({sum(clips):,.1f} s, {speaking} with speech)"
    print(f"{destination / MANIFEST} lists {counts} and {len(result.rows) - len(clips)} stills.")
    if result.edited:
        print(f"Rows that you edited or added, and that stay as they are: {result.edited}.")
    if result.noted:
        print(f"Rows with notes on what to check: {result.noted}.")
    print(f"Open {result.page}, play each clip and correct its caption in the manifest; then:")
    recipe = ["--recipe", "character_16gb"] * bool(words) + [part for word in words for part in ("--trigger", word)]
    print(" ", shlex.join(["h3core", "init", str(destination), *recipe]))
    return 0
