"""Memory and time for long sources, and start-up for a large cache. Each figure comes from a fresh process (Linux)."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import tempfile
import time
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks.processes import in_fresh_process
from h3core import preprocess, train
from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.items import decode
from h3core.data.scan.survey import survey
from h3core.device import GIB, peak_memory_gib
from h3core.geometry import Geometry

CPU = torch.device("cpu")


def write_long_video(path: Path, seconds: int = 600) -> None:
    """Two encoded seconds of 1080p with sound, repeated."""
    rng = np.random.default_rng(0)
    picture = np.asarray(Image.fromarray(rng.integers(0, 255, (68, 120, 3), np.uint8)).resize((1920, 1080)))
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", rate=30, options={"preset": "ultrafast", "crf": "30", "bf": "0"})
        video.width, video.height = 1920, 1080
        audio = container.add_stream("pcm_s16le", rate=48000, layout="stereo")
        container.start_encoding()
        frames = (av.VideoFrame.from_ndarray(np.roll(picture, 4 * index, axis=1)) for index in range(60))
        encoded = [(bytes(p), p.is_keyframe) for frame in (*frames, None) for p in video.encode(frame)]
        sound = rng.integers(-3000, 3000, 2 * 1600, np.int16).tobytes()
        for index in range(seconds * 30):
            for stream, (data, is_key) in ((video, encoded[index % 60]), (audio, (sound, True))):
                packet = av.Packet(data)
                packet.stream, packet.is_keyframe, packet.time_base = stream, is_key, Fraction(1, 30)
                packet.pts = packet.dts = index
                packet.duration = 1
                container.mux(packet)


def read_long_video(path: Path) -> str:
    imports, started = psutil.Process().memory_info().rss / GIB, time.perf_counter()
    config = DataConfig(dataset_name=str(path), long_clips="middle", default_caption="x")
    (item,) = survey(config, Geometry(), Cache(str(path.parent / "cache"))).train
    clip = decode(item, Geometry())
    figures = f"{peak_memory_gib(CPU) - imports:.2f} GiB beyond the imports, {time.perf_counter() - started:.1f} s"
    return f"{clip.frames.shape} from ten minutes of 1080p ({path.stat().st_size / GIB:.2f} GiB): {figures}"


def prepare_video(folder: Path, seconds: int) -> str:
    """All of `prepare` but Whisper and the describing model, which see one clip at a time. The sound is no speech."""
    from h3core.prepare import run
    from h3core.prepare.options import Options
    from h3core.weights import side_models

    side_models.describe_size = lambda name, flag: "not loaded"
    imports, started = psutil.Process().memory_info().rss / GIB, time.process_time()
    rows = run.prepare(folder, folder.with_name(f"{folder.name}-prepared"), Options(124, "none", None)).rows
    figures = f"{peak_memory_gib(CPU) - imports:.2f} GiB beyond the imports, {time.process_time() - started:.1f} CPU s"
    return f"prepare, {seconds} s of 1080p in {len(rows)} clips: {figures}"


def write_unseekable(path: Path, seconds: int) -> None:
    """An MP3, or a small MPG with sound."""
    rng = np.random.default_rng(0)
    with av.open(str(path), "w") as container:
        audio = container.add_stream("libmp3lame" if path.suffix == ".mp3" else "mp2", rate=32000, layout="mono")
        video = container.add_stream("mpeg2video", rate=24, width=64, height=64) if path.suffix == ".mpg" else None
        for second in range(seconds):
            sound = av.AudioFrame.from_ndarray(rng.integers(-3000, 3000, (1, 32000), np.int16), "s16", "mono")
            sound.sample_rate, sound.pts = 32000, second * 32000
            container.mux(audio.encode(sound))
            if video:
                frames = map(av.VideoFrame.from_ndarray, rng.integers(0, 255, (24, 64, 64, 3), np.uint8))
                container.mux([packet for frame in frames for packet in video.encode(frame)])


def scan_windows(folder: Path, lengths: list[int]) -> str:
    lines = []
    for suffix, seconds in itertools.product((".mp3", ".mpg"), lengths):
        write_unseekable(path := folder / f"{seconds}{suffix}", seconds)
        config, started = (
            DataConfig(dataset_name=str(path), long_clips="windows", default_caption="x"),
            time.process_time(),
        )
        count = len(survey(config, Geometry(), Cache(str(folder / "cache"))).train)
        lines.append(f"{count} windows of {seconds} s of {suffix}: {time.process_time() - started:.1f} CPU s")
    return "\n".join(lines)


def write_stills(folder: Path, count: int) -> None:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for index in range(count):
        Image.fromarray(rng.integers(0, 255, (32, 32, 3), np.uint8)).save(folder / f"{index}.png")


def start_up(config: dict[str, Any]) -> str:
    started, seen = time.perf_counter(), []
    train(config, callback=lambda _: seen.append((time.perf_counter() - started, peak_memory_gib(CPU))))
    return f"{seen[0][0]:.1f} s to the end of the first step, {seen[0][1]:.3f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--samples", type=int, nargs="*", default=[1000, 10_000])
    parser.add_argument("--prepare-seconds", type=int, nargs="*", default=[60, 600])
    parser.add_argument("--windows-seconds", type=int, nargs="*", default=[60, 600])
    parser.add_argument("--no-long-video", action="store_true")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not args.no_long_video:
            in_fresh_process(write_long_video, folder / "long.mov")
            print(in_fresh_process(read_long_video, folder / "long.mov"), flush=True)
        print(scan_windows(folder, args.windows_seconds), flush=True)
        for seconds in args.prepare_seconds:
            (source := folder / f"raw-{seconds}").mkdir()
            write_long_video(source / "long.mov", seconds)
            print(in_fresh_process(prepare_video, source, seconds), flush=True)
        write_stills(folder / "stills", max(args.samples, default=0))
        for count in args.samples:
            rows = ({"image": f"stills/{index}.png", "text": f"picture {index % 200} " * 20} for index in range(count))
            (folder / f"{count}.jsonl").write_text("\n".join(map(json.dumps, rows)))
            trainer = {"trainer_name": "audio_video", "dataset_name": folder / f"{count}.jsonl", "resolution": 32}
            config = {"pretrained_model_name_or_path": args.model, "max_train_steps": 1, "trainers": [trainer]}
            config |= {"output_dir": folder / f"run-{count}", "cache_dir": folder / "cache"}
            in_fresh_process(preprocess, config)
            print(f"{count:,} cached samples: {in_fresh_process(start_up, config)}", flush=True)


if __name__ == "__main__":
    main()
