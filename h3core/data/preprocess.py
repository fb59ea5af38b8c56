"""Fill the cache: one encoder in memory at a time, and none for what is already there."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from h3core.data import encoders, fastvideo
from h3core.data.cache import Cache
from h3core.data.items import Item, decode_frames, decode_sound
from h3core.data.keys import Keys
from h3core.device import release_memory
from h3core.errors import DataError
from h3core.files import derive_seed
from h3core.geometry import Geometry
from h3core.reporting.console import progress

DECODE_AHEAD = 2
Job = tuple[str, Callable[[], tuple[Any, ...]]]  # what to call it in an error, and how to get the encoder's arguments


def fill_cache(
    items: Sequence[Item], prompts: Iterable[str], keys: Keys, device: torch.device, dtype: torch.dtype
) -> None:
    """`dtype` is the text encoder's; the VAEs encode in float32."""
    cache, model = keys.cache, keys.model
    imports: dict[str, list[Item]] = defaultdict(list)
    videos: dict[str, Job] = {}
    sounds: dict[str, Job] = {}
    captions = dict.fromkeys(prompts)
    for item in items:
        if item.row is not None:
            own = [keys.video(item), f"text/{item.video_id}", *([keys.audio(item)] if item.has_audio else [])]
            if not all(entry in cache for entry in own):
                imports[item.path].append(item)
        elif (entry := keys.video(item)) not in cache:
            videos[entry] = (item.file, partial(video_arguments, item))
        if (item.row is None or not item.has_audio) and (entry := keys.audio(item)) not in cache:
            sounds[entry] = (item.file, partial(audio_arguments, item, model.geometry))
        captions.update(dict.fromkeys(() if item.text_id else item.captions))
    texts: dict[str, Job] = {
        entry: (f"the caption {caption!r:.60}", partial(tuple, [caption]))
        for caption in captions
        if (entry := keys.text(caption)) not in cache
    }

    for path, rows in imports.items():
        fastvideo.import_rows(Path(path), rows, keys)
    for title, jobs, load in (
        ("Encoding video", videos, lambda: encoders.VideoEncoder(model, device)),
        ("Encoding sound", sounds, lambda: encoders.AudioEncoder(model, device)),
        ("Encoding text", texts, lambda: encoders.TextEncoder(model, device, dtype)),
    ):
        if jobs:
            encode_all(title, jobs, load, cache)
            release_memory()


def video_arguments(item: Item) -> tuple[np.ndarray, int]:
    return decode_frames(item), derive_seed(item.video_id)


def audio_arguments(item: Item, geometry: Geometry) -> tuple[np.ndarray]:
    sound = decode_sound(item, geometry)
    # A zero latent is not silence, so silence is encoded like any other sound.
    return (np.zeros((2, geometry.audio_samples(item.cut.num_frames)), np.float32) if sound is None else sound,)


@torch.no_grad()
def encode_all(
    title: str, jobs: Mapping[str, Job], load: Callable[[], Callable[..., encoders.Tensors]], cache: Cache
) -> None:
    encoder = None
    with progress(title, len(jobs)) as bar, closing(claimed(jobs, cache)) as work:
        for entry, arguments in work:
            encoder = encoder or load()
            try:
                tensors = encoder(*arguments.result())
                if not all(tensor.isfinite().all() for tensor in tensors.values()):
                    raise DataError("the encoder gave values that are not finite; check the checkpoint's files")
            except (DataError, torch.OutOfMemoryError) as error:
                raise DataError(f"{title} failed at {jobs[entry][0]}: {error}. Finished work is kept.") from error
            cache.write(entry, **tensors)
            bar.update()
        bar.update(len(jobs) - bar.n)


def claimed(jobs: Mapping[str, Job], cache: Cache) -> Generator[tuple[str, Future[tuple[Any, ...]]]]:
    """The jobs that no other process has taken, decoded ahead. It ends only when every entry is in the cache."""
    ahead: deque[tuple[str, FileLock, Future[tuple[Any, ...]]]] = deque()

    def hand_over(keep: int) -> Iterator[tuple[str, Future[tuple[Any, ...]]]]:
        while len(ahead) > keep:
            yield ahead[0][0], ahead[0][2]
            ahead.popleft()[1].release()

    with ThreadPoolExecutor(DECODE_AHEAD) as pool:
        try:
            # The second round waits for the other processes, holding no lock, and takes over from any that died.
            for waits in (False, True):
                for entry, (_, prepare) in jobs.items():
                    if entry in cache:
                        continue
                    lock = cache.lock(entry)
                    try:
                        lock.acquire(blocking=waits)
                    except Timeout:
                        continue
                    if entry in cache:
                        lock.release()
                        continue
                    ahead.append((entry, lock, pool.submit(prepare)))
                    yield from hand_over(keep=0 if waits else DECODE_AHEAD)
                yield from hand_over(keep=0)
        finally:
            for _, lock, _ in ahead:
                lock.release()
