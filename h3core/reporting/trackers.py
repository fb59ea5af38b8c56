"""Metrics, grids, video and sound to TensorBoard and wandb."""

from __future__ import annotations

import html
import importlib.util
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.tracking import TensorBoardTracker, WandBTracker
from PIL import Image

from h3core.config.schema import setting
from h3core.errors import ConfigError
from h3core.files import make_output_folder
from h3core.media.clip import Clip
from h3core.media.write import gif_bytes, wav_bytes

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class WandbConfig:
    name: str | None = setting(None, "The run's name in wandb. Default: the name of output_dir.")
    entity: str | None = setting(None, "The wandb user or team. Default: wandb's own.")
    group: str | None = setting(None, "The wandb group that the run belongs to.")
    tags: list[str] = setting(list, "The run's tags in wandb.")

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value}


def check_installed(names: Iterable[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise ConfigError("report_to", f"{name} is not installed. Run: pip install {name}")


def log_in(names: Iterable[str]) -> None:
    """Let wandb ask for its login now. When the trackers start, hours later, there may be nobody to answer."""
    if "wandb" not in names:
        return
    import wandb

    try:
        if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
            wandb.login()
    except Exception as error:  # as in `Trackers`, its trouble must not cost the run
        fix = "To use wandb, stop the run, run `wandb login` or set WANDB_API_KEY, and start again."
        logger.warning("The login to wandb failed (%s). Training goes on, probably without it. %s", error, fix)


class Trackers:
    """The trackers of `accelerator`. One that fails is reported, and the run goes on."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.trackers: list[Any] = accelerator.trackers  # only the first process starts any
        self.failed: set[str] = set()

    def start(self, names: Iterable[str], project: str, folder: Path, step: int, run: Mapping[str, Any]) -> None:
        """Go on from `step`. `run` has the keyword arguments of `wandb.init`."""
        for name in dict.fromkeys(names):
            with self._guard(name):
                if name == "tensorboard":
                    tracker = TensorBoardTracker(project, folder / "logs", purge_step=step)
                else:
                    make_output_folder(folder / "wandb")
                    tracker = WandBTracker(project, resume="allow", dir=str(folder), **{"name": folder.name, **run})
                tracker.start()
                self.trackers.append(tracker)

    def hyperparameters(self, settings: Mapping[str, Any], metrics: Sequence[str]) -> None:
        """Log the settings under their dotted keys, for comparing runs. TensorBoard shows `metrics` beside them."""
        plain = {
            key: v if isinstance(v, int | float | str) else json.dumps(v, default=str) for key, v in settings.items()
        }
        for tracker in self.trackers:
            with self._guard(tracker.name):
                if tracker.name == "tensorboard":
                    from torch.utils.tensorboard.summary import hparams

                    # `add_hparams` would make them a run of their own, apart from the curves.
                    for summary in hparams(plain, dict.fromkeys(metrics, 0.0))[:2]:
                        tracker.writer.file_writer.add_summary(summary)
                else:  # it has the nested config already, but cannot look into a list
                    tracker.store_init_configuration({k: v for k, v in plain.items() if k.startswith("trainers.")})

    def finish(self) -> None:
        for tracker in self.trackers:
            with self._guard(tracker.name):
                tracker.finish()

    def log(self, values: Mapping[str, float], step: int) -> None:
        for tracker in self.trackers:
            with self._guard(tracker.name):
                tracker.log(dict(values), step=step)

    def picture(self, tag: str, path: Path, step: int) -> None:
        for tracker in self.trackers:
            with self._guard(tracker.name):
                if tracker.name == "tensorboard":
                    with Image.open(path) as image:
                        tracker.writer.add_image(tag, np.array(image), step, dataformats="HWC")
                    tracker.writer.flush()
                else:
                    import wandb

                    tracker.log({tag: wandb.Image(str(path))}, step=step)

    def clip(self, tag: str, title: str, clip: Clip, mp4: Path, step: int) -> None:
        for tracker in self.trackers:
            with self._guard(tracker.name):
                if tracker.name == "tensorboard":
                    to_tensorboard(tracker.writer, tag, title, clip, step)
                else:
                    tracker.log(for_wandb(tag, title, clip, mp4), step=step)

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a tracker's trouble must not cost the run
            if name not in self.failed:
                logger.warning("Logging to %s failed (%r). Training goes on; metrics.jsonl is complete.", name, error)
            self.failed.add(name)


def to_tensorboard(writer: Any, tag: str, title: str, clip: Clip, step: int) -> None:
    """Log a clip with summaries built by hand: `add_video` needs an old moviepy, and `add_audio` is mono."""
    from tensorboard.compat.proto import summary_pb2

    summary: Any = summary_pb2.Summary()
    height, width = clip.frames.shape[1:3]
    gif = {"height": height, "width": width, "colorspace": 3, "encoded_image_string": gif_bytes(clip)}
    summary.value.add(tag=f"{tag}/video", image=gif)
    if clip.sound is not None:
        wav = {"encoded_audio_string": wav_bytes(clip.sound, clip.sample_rate), "content_type": "audio/wav"}
        shape = {"sample_rate": clip.sample_rate, "num_channels": 2, "length_frames": clip.sound.shape[1]}
        summary.value.add(tag=f"{tag}/audio", audio=wav | shape)
    writer.file_writer.add_summary(summary, step)
    writer.add_text(f"{tag}/title", f"<pre>{html.escape(title)}</pre>", step)  # TensorBoard renders Markdown


def for_wandb(tag: str, title: str, clip: Clip, mp4: Path) -> dict[str, Any]:
    """Wrap a clip as files, which need neither moviepy nor soundfile. wandb copies them when they are logged."""
    import wandb

    media: dict[str, Any] = {f"{tag}/video": wandb.Video(str(mp4), caption=title, format="mp4")}
    if clip.sound is not None:
        wav = mp4.with_suffix(".wav")
        wav.write_bytes(wav_bytes(clip.sound, clip.sample_rate))
        media[f"{tag}/audio"] = wandb.Audio(str(wav), caption=title)
    return media
