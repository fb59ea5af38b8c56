"""A dataset of prompts alone, for trainers that generate their own clips."""

from __future__ import annotations

from pathlib import Path

from h3core.data.config import DataConfig
from h3core.data.items import Item
from h3core.data.scan.captions import captions_of
from h3core.data.scan.selection import Skipped
from h3core.data.sources.entries import Entry
from h3core.data.triggers import for_each_word
from h3core.errors import ConfigError, DataError
from h3core.files import digest, read_text
from h3core.media.clip import Cut

MOST_BYTES = 64 * 2**20


def prompt_lines(path: Path) -> list[tuple[int, str]]:
    """Read each line that is not empty, with its number. `\\n` stands for a line break."""
    lines = enumerate(read_text(path, MOST_BYTES).split("\n"), 1)
    return [(number, line.strip().replace("\\n", "\n")) for number, line in lines if line.strip()]


def prompt_items(name: str, key: str, config: DataConfig, skipped: list[Skipped]) -> list[Item]:
    """Make an item of each line. Its latents are black and silence."""
    path, cut, items = Path(name), Cut(0.0, config.num_frames, *config.resolution), list[Item]()
    if path.suffix.lower() != ".txt" or not path.is_file():
        raise ConfigError(
            key, f"{name} is not a .txt file. With `media: prompts`, give one with a prompt on each line."
        )
    if config.task != "t2va" or config.companion_dirs() or config.guide_from:
        raise ConfigError("media", "is `prompts`, so there are no clips for keyframes, references, guides or masks.")
    black = digest("black", cut.num_frames, config.resolution)
    words = config.trigger_words()
    for number, text in ((number, text) for number, line in prompt_lines(path) for text in for_each_word(line, words)):
        file, group = f"{path.name}, line {number}", len(items) // config.pair_sampler_group_size
        try:
            captions = captions_of(Entry(file, captions=(text,)), config)
            items.append(Item(file, "", cut, black, None, captions=captions, group=group, repeats=config.repeats))
        except DataError as error:
            skipped.append(Skipped(file, str(error)))
    return items
