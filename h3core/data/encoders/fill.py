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

from h3core.data.cache.inventory import record_uses
from h3core.data.cache.keys import Keys
from h3core.data.cache.store import Cache
from h3core.data.conditions import Prompt, Source, condition_frames, condition_sound
from h3core.data.encoders import vaes as encoders
from h3core.data.encoders.text import TextEncoder
from h3core.data.items import GuideItem, Item, decode_frames, decode_sound
from h3core.data.masks import inpaint_weights, mask_weights
from h3core.data.sources import fastvideo
from h3core.device import release_memory
from h3core.errors import DataError
from h3core.files import derive_seed
from h3core.geometry import Geometry
from h3core.reporting.console import progress

DECODE_AHEAD = 2
TEXT_BATCH_ROWS = 400_000  # 4 GiB of hidden states for the released encoder in bf16
CONDITION_SEED = 42  # the stock pipeline's, for the posterior sample


class Job(NamedTuple):
    """One call of an encoder."""

    label: str
    entries: tuple[str, ...]  # that it fills
    arguments: Callable[[], tuple[Any, ...]]


def fill_cache(
    items: Sequence[Item],
    prompts: Iterable[Prompt],
    keys: Keys,
    device: torch.device,
    dtype: torch.dtype,
    optional_prompts: Iterable[Prompt] = (),
    guides: Iterable[GuideItem] = (),
) -> None:
    """Encode what the cache lacks. `dtype` is the text encoder's; the VAEs encode in float32.

    The `optional_prompts` are encoded only if other prompts need the text encoder anyway. `guides` belong to no item.
    """
    cache, model, geometry = keys.cache, keys.model, keys.model.geometry
    imports: dict[str, list[Item]] = defaultdict(list)
    jobs: dict[str, dict[str, Job]] = {"mask": {}, "video": {}, "audio": {}}

    def want(entry: str | None, label: str, arguments: Callable[..., Any], subject: Item | Source) -> None:
        if entry and entry not in cache:
            jobs[entry.partition("/")[0]][entry] = Job(label, (entry,), partial(arguments, subject, geometry))

    wanted = dict.fromkeys(prompts)
    for item in items:
        if item.row is None:
            want(keys.video(item), item.file, video_arguments, item)
        elif not all(entry in cache for entry in fastvideo.entries_of(item, keys)):
            imports[item.path].append(item)
        if item.row is None or not item.has_audio:
            want(keys.audio(item), item.file, audio_arguments, item)
        want(keys.mask(item), item.file, mask_arguments, item)
        want(keys.inpaint_mask(item), item.file, inpaint_arguments, item)
        captions = () if item.text_id else item.captions
        wanted |= dict.fromkeys(Prompt(caption, sources) for sources in item.variants() for caption in captions)
    for guide in (*guides, *(guide for item in items for guide in item.guides)):
        if guide.video:
            want(keys.video(guide.video), guide.video.path, video_arguments, guide.video)
        if guide.audio:
            want(keys.audio(guide.audio), guide.audio.path, audio_arguments, guide.audio)
    for source in dict.fromkeys(source for prompt in wanted for source in prompt.conditions):
        video, audio = keys.condition(source)
        want(video, source.path, condition_video_arguments, source)
        want(audio, source.path, condition_audio_arguments, source)
    texts = {entry: prompt for prompt in wanted if (entry := keys.text(*prompt)) not in cache}
    if texts:
        texts |= {entry: prompt for prompt in optional_prompts if (entry := keys.text(*prompt)) not in cache}
    sees = any(prompt.conditions for prompt in texts.values())

    if missing := len(imports) + len(texts) + sum(map(len, jobs.values())):
        cache.require_writable(missing)
    record_uses(items, keys)
    for path, rows in imports.items():
        fastvideo.import_rows(Path(path), rows, keys)
    stages: list[tuple[str, Iterable[Job], Callable[[], Any]]] = [
        ("Reading masks", jobs["mask"].values(), lambda: lambda weights: [{"weights": weights}]),
        ("Encoding video", jobs["video"].values(), lambda: encoders.VideoEncoder(model, device)),
        ("Encoding sound", jobs["audio"].values(), lambda: encoders.AudioEncoder(model, device)),
        ("Encoding text", text_jobs(texts, geometry), lambda: TextEncoder(model, device, dtype, vision=sees)),
    ]
    for title, work, load in stages:
        if work := list(work):
            encode_all(title, work, load, cache)
            release_memory()


def video_arguments(item: Item, _: Geometry) -> tuple[np.ndarray, int]:
    return decode_frames(item), derive_seed(item.video_id)


def audio_arguments(item: Item, geometry: Geometry) -> tuple[np.ndarray]:
    sound = decode_sound(item, geometry)
    # A zero latent is not silence, so silence is encoded like any other sound.
    return (np.zeros((2, geometry.audio_samples(item.cut.num_frames)), np.float32) if sound is None else sound,)


def mask_arguments(item: Item, geometry: Geometry) -> tuple[torch.Tensor | None]:
    return (mask_weights(item.mask, geometry) if item.mask else None,)


def inpaint_arguments(item: Item, geometry: Geometry) -> tuple[torch.Tensor]:
    assert item.inpaint_mask
    return (inpaint_weights(item.inpaint_mask, geometry.latent_frames(item.cut.num_frames), geometry),)


def condition_video_arguments(source: Source, geometry: Geometry) -> tuple[np.ndarray, int]:
    return condition_frames(source)[: source.encoded_frames(geometry)], CONDITION_SEED


def condition_audio_arguments(source: Source, geometry: Geometry) -> tuple[np.ndarray | None]:
    return (condition_sound(source, geometry),)


def text_jobs(prompts: Mapping[str, Prompt], geometry: Geometry) -> Iterator[Job]:
    """Group prompts into large batches, since each reads the encoder from disk. Equal conditions stay together."""
    order = sorted(prompts, key=lambda entry: [source.id for source in prompts[entry].conditions])
    # A picture's rows are stored four times, since Qwen adds to them after each of its first three layers.
    sizes = itertools.accumulate(prompts[entry].rough_rows(geometry, 4) for entry in order)
    for _, group in itertools.groupby(zip(sizes, order, strict=True), lambda pair: pair[0] // TEXT_BATCH_ROWS):
        entries = tuple(entry for _, entry in group)
        yield Job(f"a batch of {len(entries)} captions", entries, partial(tuple, [[prompts[e] for e in entries]]))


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
    """Yield the jobs that no other process has taken, decoded ahead. End only when every entry is in the cache."""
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
