"""Clips of the miniature's world, as files to train on."""

from __future__ import annotations

import os
from pathlib import Path

from h3core.files import write_text
from h3core.media.clip import Clip
from h3core.media.write import write_mp4
from h3core.mini import world

CAPTION = f"a {world.CONCEPT_NAME} bounces sideways"


def draw_clips(
    folder: str | os.PathLike[str], count: int = 7, *, num_frames: int = 22, sound: bool = True
) -> list[Path]:
    """Write captioned clips of a zorb, a magenta ring with a shrill tone. Existing files are not changed."""
    paths = [Path(folder, f"{index:02d}.mp4") for index in range(count)]
    for index, path in enumerate(paths):
        phase = index * world.CROSSING // count
        scene = world.Scene(motion="sideways", **world.CONCEPT, lane=world.LANES[1], phase=phase)
        draw_scene(path, scene, CAPTION, num_frames=num_frames, sound=sound)
    return paths


def draw_scene(
    path: str | os.PathLike[str],
    scene: world.Scene,
    caption: str | None = None,
    *,
    num_frames: int = 22,
    sound: bool = True,
) -> None:
    """Write a scene as an MP4, and any `caption` in a .txt file beside it. Files that exist are left as they are."""
    path = Path(path)
    if path.exists():
        return
    if caption is not None and not path.with_suffix(".txt").exists():
        write_text(path.with_suffix(".txt"), caption)
    tone = world.draw_sound(scene, num_frames) if sound else None
    write_mp4(path, Clip(world.draw_frames(scene, num_frames), tone))
