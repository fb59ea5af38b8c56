"""Labelled grids of frames."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from h3core.media.clip import Clip

PAPER, INK, WAVE = (250, 250, 248), (25, 25, 30), (60, 110, 190)
GAP, FONT_SIZE, WAVE_HEIGHT = 4, 14, 28
SMALLEST_CELL, LARGEST_CELL = 96, 224  # heights
FULL_SIZE_ROWS = 16  # in a grid with more, the cells shrink, so that its area stays about the same
POSTER_SIDES = (256, 640)  # the least and the most, for the longer one
STRIP_FRAMES = 3  # of a cell in a comparison


class Cell(NamedTuple):
    """One sample in a comparison."""

    trainer: str
    title: str
    strip: Image.Image


def poster(clip: Clip) -> Image.Image:
    """The middle frame, which a player shows until it is started."""
    frame = Image.fromarray(clip.frames[len(clip.frames) // 2])
    least, most = POSTER_SIDES
    side = min(max(*frame.size, least), most)
    return ImageOps.contain(frame, (side, side))


def short_strip(clip: Clip) -> Image.Image:
    return film_strip(clip, STRIP_FRAMES)


def comparison_grid(variants: Sequence[Sequence[tuple[str, Sequence[Cell]]]]) -> Image.Image:
    """For each sample, its title and then that sample in rows and columns of labelled variants."""
    samples = [cells for row in variants for _, cells in row]
    longest = max(samples, key=len)
    cell_width = max(200, *(cell.strip.width for cells in samples for cell in cells)) + 3 * GAP
    width = max(480, cell_width * max(map(len, variants)))
    names_trainers = len({cell.trainer for cell in longest}) > 1
    parts, top = [], GAP  # each picture with its corner
    for index, sample in enumerate(longest):
        title = label(f"{sample.trainer}: {sample.title}" if names_trainers else sample.title, width)
        parts.append((title, (GAP, top)))
        top += title.height
        for row in variants:
            height = 0
            for column, (name, cells) in enumerate(row):
                if index < len(cells):
                    caption, strip, left = label(name, cell_width, WAVE), cells[index].strip, GAP + column * cell_width
                    parts += [(caption, (left, top)), (strip, (left, top + caption.height))]
                    height = max(height, caption.height + strip.height)
            top += height
        top += 4 * GAP
    grid = Image.new("RGB", (width + 2 * GAP, top), PAPER)
    for picture, corner in parts:
        grid.paste(picture, corner)
    return grid


def frame_grid(titles: Sequence[str], clips: Sequence[Clip], columns: int = 8) -> Image.Image:
    """A row for each clip: its title, evenly spaced frames, and the loudness of its sound over time."""
    tallest = round(LARGEST_CELL * math.sqrt(FULL_SIZE_ROWS / max(FULL_SIZE_ROWS, len(clips))))
    strips = [film_strip(clip, columns, tallest) for clip in clips]
    width = max(480, *(strip.width for strip in strips))
    rows = [part for title, strip in zip(titles, strips, strict=True) for part in (label(title, width), strip)]
    grid, top = Image.new("RGB", (width + 2 * GAP, sum(row.height for row in rows) + 2 * GAP), PAPER), GAP
    for row in rows:
        grid.paste(row, (GAP, top))
        top += row.height
    return grid


def film_strip(clip: Clip, columns: int, tallest: int = LARGEST_CELL) -> Image.Image:
    count, height, width = clip.frames.shape[:3]
    cell_height = min(max(height, SMALLEST_CELL), tallest)
    cell = (round(width * cell_height / height), cell_height)
    picks = np.linspace(0, count - 1, min(columns, count)).round().astype(int)
    sound = clip.sound if count > 1 else None
    size = (len(picks) * (cell[0] + GAP) - GAP, cell_height + GAP + (0 if sound is None else WAVE_HEIGHT))
    strip = Image.new("RGB", size, PAPER)
    for column, index in enumerate(picks):
        frame = Image.fromarray(clip.frames[index]).resize(cell, Image.Resampling.BICUBIC)
        strip.paste(frame, (column * (cell[0] + GAP), 0))
    if sound is not None:
        pen, middle = ImageDraw.Draw(strip), cell_height + GAP + WAVE_HEIGHT // 2
        for x, part in enumerate(np.array_split(np.abs(sound).max(axis=0), strip.width)):
            reach = round(min(float(part.max(initial=0)), 1) * (WAVE_HEIGHT // 2 - 1))
            pen.line([(x, middle - reach), (x, middle + reach)], fill=WAVE)
    return strip


def label(title: str, width: int, colour: tuple[int, int, int] = INK) -> Image.Image:
    lines = textwrap.wrap(title, width * 9 // (5 * FONT_SIZE), max_lines=2, placeholder=" ...") or [""]
    image = Image.new("RGB", (width, len(lines) * (FONT_SIZE + GAP) + 2 * GAP), PAPER)
    font = ImageFont.load_default(FONT_SIZE)
    ImageDraw.Draw(image).multiline_text((0, GAP), "\n".join(lines), fill=colour, font=font)
    return image
