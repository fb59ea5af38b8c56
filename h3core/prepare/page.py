"""clips.html: each row of the manifest beside its caption, played from the source file itself."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from urllib.parse import quote

from h3core.errors import DataError
from h3core.files import PREPARED_PAGE, atomic, write_text
from h3core.geometry import FPS
from h3core.prepare.footage import Footage
from h3core.prepare.rows import MANIFEST, Memory, Row, cell_for, note_key, times_of
from h3core.reporting.console import progress

POSTER_SIDE = 480
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1b22; margin: 2rem auto; max-width: 70rem; padding: 0 1rem }
article { display: flex; flex-wrap: wrap; gap: 1.2rem; padding: 1rem 0; border-top: 1px solid #ddd }
figure { margin: 0; flex: 0 0 20rem } section { flex: 1 1 20rem; min-width: 0; overflow-wrap: anywhere }
video, img { width: 20rem; height: 14rem; object-fit: contain; background: #111; display: block; cursor: pointer }
button { margin-top: .4rem; padding: .3rem 1rem; font: inherit } h2 { font-size: 1rem; margin: 0 }
small { color: #555 } .caption { white-space: pre-wrap }
.note { background: #fff4d6; border-left: 4px solid #d99a00; padding: .3rem .8rem }
"""
# A player's own controls would show the whole source file, so a button plays just the clip.
SCRIPT = """
let stop = () => {};
async function play(figure) {
  const again = figure.classList.contains("playing");
  stop();
  if (again) return;
  const players = [...figure.querySelectorAll("video, audio")], button = figure.querySelector("button");
  const start = Number(figure.dataset.start), end = Number(figure.dataset.end);
  const timer = setInterval(() => { if (players[0].currentTime >= end - 0.02 || players[0].ended) stop(); }, 5);
  stop = () => {
    clearInterval(timer);
    for (const player of players) { player.removeAttribute("src"); player.load(); }
    figure.classList.remove("playing");
    button.textContent = "Play";
  };
  figure.classList.add("playing");
  button.textContent = "Stop";
  for (const player of players) player.src = `${player.dataset.file}#t=${start}`;
  try { await Promise.all(players.map(player => player.play())); } catch (error) {
    if (error.name === "AbortError") return;
    stop();
    button.textContent = "This browser cannot play the file. Use h3core check --preview.";
  }
}
for (const figure of document.querySelectorAll("figure[data-start]")) figure.onclick = () => play(figure);
"""


def write_page(
    destination: Path,
    rows: Sequence[Row],
    footage: Mapping[str, Footage],
    notes: Mapping[str, list[str]],
    memory: Memory,
) -> Path:
    """Write the page. The keys of `footage` are the rows' `video` cells, and those of `notes` are `note_key`s."""
    articles = []
    with progress("Writing the page", len(rows), transient=True) as bar:
        for line, row in enumerate(rows, 1):
            source = footage.get(str(row.get("video")))
            own_notes = notes.get(note_key(row), []) if source else ["Its source file is unusable or missing."]
            figure = figure_for(row, source, destination, memory) if source else "<figure></figure>"
            articles.append(f"<article>{figure}{section_for(row, line, source, own_notes)}</article>")
            bar.update()
    advice = (
        f"Models wrote these captions. Play each clip, and correct its line in {MANIFEST}: the words, who speaks, and "
        "any other sound or music. Delete the lines that you do not want. Running <code>h3core prepare</code> again "
        "keeps your changes and updates this page."
    )
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Clips</title><style>{STYLE}</style>'
    body = f"<h1>{len(rows):,} clips and stills</h1><p>{advice}</p>\n" + "\n".join(articles)
    write_text(destination / PREPARED_PAGE, f"{head}{body}<script>{SCRIPT}</script></html>\n")
    return destination / PREPARED_PAGE


def address(path: Path, destination: Path) -> str:
    cell = cell_for(path, destination)
    return escape(Path(cell).as_uri() if Path(cell).is_absolute() else quote(cell))


def figure_for(row: Row, source: Footage, destination: Path, memory: Memory) -> str:
    start, end = (min(time, source.seconds) for time in times_of(row))
    poster = memory.path(("poster", source.content, start, end), ".jpg")
    if source.picture and not poster.exists():
        with suppress(DataError), atomic(poster) as partial:
            source.images(start, end, 1, POSTER_SIDE)[0].save(partial, "JPEG")
    image, file = address(poster, destination), address(source.path, destination)
    if not source.seconds or source.path.is_dir():
        return f'<figure><img loading="lazy" alt="" src="{image}"></figure>'
    if source.picture is None:
        players = f'<audio data-file="{file}"></audio>'
    elif source.audio_path:
        sound = address(source.audio_path, destination)
        players = f'<video muted poster="{image}" data-file="{file}"></video><audio data-file="{sound}"></audio>'
    else:
        players = f'<video poster="{image}" data-file="{file}"></video>'
    return f'<figure data-start="{start}" data-end="{end}">{players}<button>Play</button></figure>'


def section_for(row: Row, line: int, source: Footage | None, notes: Sequence[str]) -> str:
    start, end = times_of(row)
    length = "padded with silence" if row.get("pad_sound") else f"{(end - start) * FPS:.0f} frames"
    times = f", {start:.2f} to {end:.2f} s, {length}" if end < math.inf else ""
    times += f", sound track {row['audio_track']} (a browser plays its own choice)" if row.get("audio_track") else ""
    times += f", cropped to {row['crop']}" if row.get("crop") else ""
    captions = row.get("caption") if isinstance(row.get("caption"), list) else [row.get("caption", "")]
    parts = [
        f"<h2>{escape(source.name if source else str(row.get('video')))}</h2><small>Line {line}{escape(times)}</small>"
    ]
    parts += [f'<p class="caption">{escape(str(caption))}</p>' for caption in captions or ()]
    parts += [f'<p class="note">{escape(note)}</p>' for note in notes]
    return f"<section>{''.join(parts)}</section>"
