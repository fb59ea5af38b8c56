"""A folder without a manifest, as we and other trainers lay it out: which files are samples, and which are not."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from h3core.data.config import DataConfig
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import MEDIA_SUFFIXES, Finder, fold, stems_of
from h3core.data.sources.manifest import read_captions_by_file
from h3core.media.container import is_image, is_sound
from h3core.media.frames import are_numbered

CAPTIONS_FILE = "captions.json"  # diffusion-pipe's
LEAST_FRAMES = 5
# Whatever bears these names is a tool's own.
TOOL_FOLDERS = {"_controls", "_latent_cache", "_t_e_cache", "_clip_vision_cache", "_thumbs"}
TOOL_ENDINGS = ("-masklabel", "-condlabel")
# These may be somebody's subject too, so they count only without a caption, and when named after another picture.
HELPER_WORDS = "masks?|mattes?|alpha|depths?|depth_?maps?|poses?|openpose|canny|controls?|conditioning|thumb(nail)?s?"
HELPER_ENDING = re.compile(rf"(?P<stem>.+)(?P<ending>[-_. ](?P<word>{HELPER_WORDS}))")
REPEATS_FOLDER = re.compile(r"0*(?P<count>[1-9]\d{0,5})_.+")


@dataclass
class Layout:
    entries: list[Entry] = field(default_factory=list)
    read: set[Path] = field(default_factory=set)  # besides the entries' own files
    reasons: dict[Path, str] = field(default_factory=dict)  # why a file is not used, where its kind does not tell
    notes: list[str] = field(default_factory=list)


def read_layout(root: Path, files: Sequence[Path], config: DataConfig, finder: Finder) -> Layout:
    layout = Layout()
    listed: dict[Path, tuple[str, ...]] = {}
    for file in files:
        if file.name.lower() == CAPTIONS_FILE and (captions := read_captions_by_file(file, finder)) is not None:
            listed |= captions
            layout.read.add(file)
    media = [file for file in files if file.suffix.lower() in MEDIA_SUFFIXES]
    layout.reasons = helper_pictures(root, media, set(listed), config, finder)
    media = with_frame_folders(root, [file for file in media if file not in layout.reasons], set(listed), finder)

    clips = (file for file in media if file.is_dir() or not (is_sound(file) or is_image(file)))
    clip_stems = {(file.parent, fold(stem)) for file in clips for stem in stems_of(file.name)}
    for file in media:
        if is_sound(file) and (file.parent, fold(file.stem)) in clip_stems:
            layout.reasons[file] = "extra sound files of a clip, which can have only one; remove them"
            continue
        captions_listed = () if finder.caption(file) else listed.get(file, ())
        layout.entries.append(Entry(file.relative_to(root).as_posix(), file, captions_listed))
    used = {entry.path for entry in layout.entries if entry.captions}
    if idle := [file.name for file, captions in listed.items() if captions and file not in used]:
        why = "their file is missing, or has a caption file of its own"
        layout.notes.append(f"{len(idle)} captions in {CAPTIONS_FILE}, such as that of {idle[0]}, are not used: {why}.")
    apply_folder_repeats(layout, root, config)
    return layout


def helper_pictures(
    root: Path, media: Sequence[Path], captioned: set[Path], config: DataConfig, finder: Finder
) -> dict[Path, str]:
    """Find the masks, depth maps and the like among `media`, each with advice on what to do about it."""
    pictures = [file for file in media if not is_sound(file)]
    folders_of: dict[str, set[Path]] = defaultdict(set)
    for file in pictures:
        for stem in stems_of(file.name):
            folders_of[fold(stem)].add(file.parent)
    reasons = {}
    for file in pictures:
        stem, folders = fold(file.stem), file.relative_to(root).parts[:-1]
        ending = HELPER_ENDING.fullmatch(stem)
        in_helper_folder = bool(folders) and re.fullmatch(HELPER_WORDS, fold(folders[-1]))
        if config.mask_suffix and stem.endswith(fold(config.mask_suffix)):
            reasons[file] = "masks that belong to no clip; name each like its clip"
        elif TOOL_FOLDERS.intersection(folders):
            reasons[file] = "another tool's helper pictures; nothing to do"
        elif stem.endswith(TOOL_ENDINGS):
            reasons[file] = helper_advice(f"mask_suffix: {TOOL_ENDINGS[0]}", is_mask=stem.endswith("-masklabel"))
        elif not (ending or in_helper_folder) or file in captioned or finder.caption(file):
            continue
        elif ending and file.parent in folders_of.get(ending["stem"], ()):
            reasons[file] = helper_advice(f"mask_suffix: '{ending['ending']}'", is_mask="mask" in ending["word"])
        elif in_helper_folder and len(folders_of[stem]) > 1:
            reasons[file] = helper_advice(f"mask_dir: {file.parent}", is_mask="mask" in fold(folders[-1]))
    return reasons


def helper_advice(key: str, *, is_mask: bool) -> str:
    if is_mask:
        return f"files named like masks; set `{key}` to use them as loss masks"
    return "files named like helper pictures; to use them, list them in a manifest as samples or as `references`"


def with_frame_folders(root: Path, media: Sequence[Path], captioned: set[Path], finder: Finder) -> list[Path]:
    """Put a folder in place of its numbered stills, if only the folder has a caption: musubi-tuner's clip."""
    members = defaultdict(list)
    for file in media:
        members[file.parent].append(file)

    def is_clip(folder: Path) -> bool:
        frames = members[folder]
        if folder == root or len(frames) < LEAST_FRAMES or not all(map(is_image, frames)) or not are_numbered(frames):
            return False
        if folder.name in finder.directory(folder.parent).picture_stems or not finder.caption(folder):
            return False
        return not any(frame in captioned or finder.caption(frame) for frame in frames)

    clips = set(filter(is_clip, members))
    return list(dict.fromkeys(file.parent if file.parent in clips else file for file in media))


def apply_folder_repeats(layout: Layout, root: Path, config: DataConfig) -> None:
    """Read kohya's `10_name/` as ten repeats, but only with `folder_repeats`, since `2024_trip/` looks the same."""
    folders = {}
    for index, entry in enumerate(layout.entries):
        *parents, _ = entry.file.split("/")
        folder = parents[0] if parents else root.resolve().name
        if match := REPEATS_FOLDER.fullmatch(folder):
            folders[folder] = count = int(match["count"])
            if config.folder_repeats:
                layout.entries[index] = replace(entry, repeats=count)
    if config.folder_repeats and not folders:
        layout.notes.append(f"folder_repeats has no effect: {root} has no folder named like 10_name.")
    elif config.folder_repeats is None and folders:
        names = ", ".join(list(folders)[:5])
        fix = "If they are repeats, as in kohya's scripts, set folder_repeats: true. If not, set it to false."
        layout.notes.append(f"The numbers in the names of these folders are ignored: {names}. {fix}")
