"""What the check of the base measures on good and broken copies of the miniature, with data that it was not set on."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from h3core import load_config
from h3core.engine.stages.base_check import loss_warnings, measure_base
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import encode_data, scan_data
from h3core.engine.stages.loading import load_model
from h3core.media.clip import Clip
from h3core.media.write import wav_bytes, write_mp4
from h3core.mini import MINI_FOLDER, world
from h3core.weights.convert import convert
from h3core.weights.damage import zero_matrices


def write_datasets(folder: Path) -> list[Path]:
    """Drawn clips, smooth stills, and sound alone."""
    random = np.random.default_rng(7)
    for index, scene in enumerate([("green", "square", "vertically", "high"), ("blue", "circle", "sideways", "low")]):
        frames, sound = world.draw_frames(world.Scene(*scene), 39), world.draw_sound(world.Scene(*scene), 39)
        write_mp4(folder / f"drawn/{index}.mp4", Clip(frames, sound))
        for name in ("stills", "sounds"):
            (folder / name).mkdir(exist_ok=True)
        smooth = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize((128, 128))
        smooth.save(folder / f"stills/{index}.png")
        (folder / f"sounds/{index}.wav").write_bytes(wav_bytes(sound, 32_000))
    return [folder / name for name in ("drawn", "stills", "sounds")]


def bases(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    convert(MINI_FOLDER / "transformer", whole := folder / "whole.safetensors", "comfyui")
    yield "good", {"transformer_path": whole}
    yield "good, in NF4", {"transformer_path": whole, "memory": {"quantize": "nf4"}}
    yield "the wrong QKV order", {"transformer_path": whole, "transformer_qkv": "interleaved"}
    data = whole.read_bytes()
    for share in (0.3, 0.6, 0.85):
        (path := folder / f"{share}.safetensors").write_bytes(data[: int(len(data) * share)].ljust(len(data), b"\0"))
        yield f"{share:.0%} downloaded", {"transformer_path": path}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", type=Path, help="further folders of footage")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        datasets = [*write_datasets(folder), *parser.parse_args().datasets]
        print("| Base | Picture | Sound | Warned of by its loss | Order named | Zero matrices |")
        print("|---" * 6 + "|")
        for name, keys in bases(folder):
            shares, warnings = [], []
            for dataset in datasets:
                trainer = {"trainer_name": "audio_video", "dataset_name": dataset, "trigger_word": "zorb"}
                run = {"pretrained_model_name_or_path": "mini", "output_dir": folder, "cache_dir": folder / "cache"}
                trainers = [trainer | {"resolution": 96, "num_frames": 39}]
                blueprint = make_blueprint(load_config(run | keys | {"trainers": trainers}))
                encode_data(scan_data(blueprint))
                loss = measure_base(loaded := load_model(blueprint))
                assert loss
                shares.append(loss.shares)
                warnings += loss_warnings(loss, loaded)
            counts = (len(warnings), sum("transformer_qkv" in warning for warning in warnings))
            cells = [f"{min(own):.0%} to {max(own):.0%}" for own in zip(*shares, strict=True)]
            cells += [f"{count} of {len(datasets)}" for count in counts]
            print("", name, *cells, len(zero_matrices(loaded.source.shards)), "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
