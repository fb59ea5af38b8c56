"""Fill the cache: one encoder in memory at a time, and none for what is already there."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout

from h3core.data import encoders, fastvideo
from h3core.data.cache import Cache
from h3core.data.items import Item, decode_frames, decode_sound
from h3core.data.keys import Keys
from h3core.data.text_encoder import TextEncoder
from h3core.device import release_memory
from h3core.errors import DataError
from h3core.files import derive_seed
from h3core.geometry import Geometry
from h3core.reporting.console import progress

DECODE_AHEAD = 2
# A token takes a byte at least, so this bounds a batch's hidden states: 4 GiB for the released encoder in bf16.
TEXT_BATCH_BYTES = 400_000


class Job(NamedTuple):
    """One call of an encoder."""

    label: str
    entries: tuple[str, ...]  # that it fills
    arguments: Callable[[], tuple[Any, ...]]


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
            videos[entry] = Job(item.file, (entry,), partial(video_arguments, item))
        if (item.row is None or not item.has_audio) and (entry := keys.audio(item)) not in cache:
            sounds[entry] = Job(item.file, (entry,), partial(audio_arguments, item, model.geometry))
        captions.update(dict.fromkeys(() if item.text_id else item.captions))
    texts = {entry: caption for caption in captions if (entry := keys.text(caption)) not in cache}

    for path, rows in imports.items():
        fastvideo.import_rows(Path(path), rows, keys)
    for title, jobs, load in (
        ("Encoding video", list(videos.values()), lambda: encoders.VideoEncoder(model, device)),
        ("Encoding sound", list(sounds.values()), lambda: encoders.AudioEncoder(model, device)),
        ("Encoding text", list(text_jobs(texts)), lambda: TextEncoder(model, device, dtype)),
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


def text_jobs(captions: Mapping[str, str]) -> Iterator[Job]:
    """Large batches, since each one reads the encoder from disk."""
    sizes = itertools.accumulate(len(caption.encode()) for caption in captions.values())
    for _, group in itertools.groupby(zip(sizes, captions, strict=True), lambda pair: pair[0] // TEXT_BATCH_BYTES):
        entries = tuple(entry for _, entry in group)
        yield Job(f"a batch of {len(entries)} captions", entries, partial(tuple, [[captions[e] for e in entries]]))


@torch.no_grad()
def encode_all(
    title: str, jobs: Sequence[Job], load: Callable[[], Callable[..., list[encoders.Tensors]]], cache: Cache
) -> None:
    encoder, total = None, sum(len(job.entries) for job in jobs)
    with progress(title, total) as bar, closing(claimed(jobs, cache)) as work:
        for job, arguments in work:
            encoder = encoder or load()
            try:
                results = encoder(*arguments.result())
                if not all(tensor.isfinite().all() for tensors in results for tensor in tensors.values()):
                    raise DataError("the encoder gave values that are not finite; check the checkpoint's files")
            except (DataError, torch.OutOfMemoryError) as error:
                raise DataError(f"{title} failed at {job.label}: {error}. Finished work is kept.") from error
            for entry, tensors in zip(job.entries, results, strict=True):
                cache.write(entry, **tensors)
            bar.update(len(job.entries))
        bar.update(total - bar.n)


def claimed(jobs: Sequence[Job], cache: Cache) -> Generator[tuple[Job, Future[tuple[Any, ...]]]]:
    """The jobs that no other process has taken, decoded ahead. It ends only when every entry is in the cache."""
    ahead: deque[tuple[Job, Future[tuple[Any, ...]], FileLock]] = deque()

    def is_done(job: Job) -> bool:
        return all(entry in cache for entry in job.entries)

    def hand_over(keep: int) -> Iterator[tuple[Job, Future[tuple[Any, ...]]]]:
        while len(ahead) > keep:
            yield ahead[0][:2]
            ahead.popleft()[2].release()

    with ThreadPoolExecutor(DECODE_AHEAD) as pool:
        try:
            # The second round waits for the other processes, holding no lock, and takes over from any that died.
            for waits in (False, True):
                for job in itertools.filterfalse(is_done, jobs):
                    lock = cache.lock(job.entries[0])
                    try:
                        lock.acquire(blocking=waits)
                    except Timeout:
                        continue
                    if is_done(job):
                        lock.release()
                        continue
                    ahead.append((job, pool.submit(job.arguments), lock))
                    yield from hand_over(keep=0 if waits else DECODE_AHEAD)
                yield from hand_over(keep=0)
        finally:
            for *_, lock in ahead:
                lock.release()
