"""Keep many decoded clips on the disk instead of in memory. One clip of the usual size takes 0.14 GiB."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Self, overload

import numpy as np

from h3core.files import make_output_folder
from h3core.media.clip import Clip


class StoredClips(Sequence[Clip]):
    """A list of clips in a temporary file in `folder`. Each is read when it is asked for, exactly as it was given."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file: IO[bytes] | None = None
        self._entries: list[tuple[int, bool, int]] = []  # the start in the file, whether it has sound, the sample rate

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def extend(self, clips: Iterable[Clip]) -> None:
        for clip in clips:
            if self._file is None:  # beside the results, since the system's temporary folder may lie in memory
                make_output_folder(self.folder)
                self._file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            start = self._file.seek(0, 2)
            for array in (clip.frames, clip.sound):
                if array is not None:
                    np.save(self._file, np.ascontiguousarray(array), allow_pickle=False)
            self._entries.append((start, clip.sound is not None, clip.sample_rate))

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Clip: ...

    @overload
    def __getitem__(self, index: slice) -> list[Clip]: ...

    def __getitem__(self, index: int | slice) -> Clip | list[Clip]:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        start, has_sound, sample_rate = self._entries[index]
        assert self._file
        self._file.seek(start)
        frames = np.load(self._file, allow_pickle=False)
        return Clip(frames, np.load(self._file, allow_pickle=False) if has_sound else None, sample_rate)
