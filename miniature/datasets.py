"""Draw the clips, references and manifests that the miniature's transformers learn from."""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from h3core.files import write_text
from h3core.media.clip import Clip
from h3core.media.write import wav_bytes, write_mp4
from h3core.mini import world

CLIPS = {22: 1200, 39: 600, 124: 250}  # by their frames
KEYFRAME_CLIPS = {22: 400, 39: 100}
REFERENCE_CLIPS = {22: 600, 39: 200, 124: 100}


def partial_caption(scene: world.Scene, rng: random.Random) -> str:
    """Leaves things out, so that the model also takes short prompts and other lengths."""
    colour, motion, tone = (
        part if rng.random() < 0.5 else "" for part in (scene.colour, scene.motion, f"with a {scene.pitch} tone")
    )
    return " ".join(filter(None, ("a", colour, rng.choice([scene.shape, "shape"]), "bounces", motion, tone)))


def scenes(num_frames: int) -> Iterator[tuple[str, world.Scene, str]]:
    """Each clip's file, scene and partial caption."""
    rng = random.Random(num_frames)
    for index in range(CLIPS[num_frames]):
        yield f"{num_frames}/{index:04d}.mp4", (scene := world.random_scene(rng)), partial_caption(scene, rng)


def write_manifest(path: Path, rows: list[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def draw_datasets(folder: Path) -> None:
    for num_frames in CLIPS:
        clips = list(scenes(num_frames))
        for name, scene, _ in clips:
            if not (folder / name).exists():
                clip = Clip(world.draw_frames(scene, num_frames), world.draw_sound(scene, num_frames))
                write_mp4(folder / name, clip, lossless=True)
        rows = [{"video": name, "caption": [*[scene.caption] * 5, partial]} for name, scene, partial in clips]
        write_manifest(folder / f"t2va_{num_frames}.jsonl", rows)
        # Captions that leave the look to the keyframes or the reference, so that the model must read those.
        rows = [{"video": name, "caption": scene.caption_without_look} for name, scene, _ in clips]
        write_manifest(folder / f"fl2va_{num_frames}.jsonl", rows[: KEYFRAME_CLIPS.get(num_frames, 0)])
        rows = [with_references(folder, *clip[:2], index) for index, clip in enumerate(clips)]
        write_manifest(folder / f"ref2va_{num_frames}.jsonl", rows[: REFERENCE_CLIPS[num_frames]])


def with_references(folder: Path, name: str, scene: world.Scene, index: int) -> dict[str, Any]:
    """A picture of the same shape somewhere else; in a quarter of the rows also a sound, in place of the pitch."""
    place = index % len(world.LANES)
    picture, sound = f"references/{scene.colour}-{scene.shape}-{place}.png", f"references/{scene.pitch}.wav"
    elsewhere = replace(scene, motion="sideways", lane=world.LANES[place], phase=(7, 3, 11)[place])
    (folder / "references").mkdir(exist_ok=True)
    Image.fromarray(world.draw_frames(elsewhere, 1)[0]).save(folder / picture)
    (folder / sound).write_bytes(wav_bytes(world.draw_sound(replace(scene, phase=0), 6), world.SAMPLE_RATE))
    if index % 4:
        return {"video": name, "caption": scene.caption_without_look, "references": [picture]}
    return {"video": name, "caption": f"a shape bounces {scene.motion}", "references": [picture, sound]}
