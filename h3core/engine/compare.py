"""Open runs, and write the page that compares them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from h3core.config.flat import flatten
from h3core.config.text import parse_yaml, read_yaml
from h3core.data.cache.bundled import BUNDLE_RUNS
from h3core.engine.output.folder import config_text
from h3core.engine.output.marker import is_run_folder
from h3core.engine.output.saved_steps import saved_steps, verdict_on
from h3core.engine.results import open_run
from h3core.errors import ConfigError
from h3core.evaluation.comparison import MARK, ComparedRun, write_comparison
from h3core.evaluation.status import read_results
from h3core.files import in_number_order

COMPARISON_FILE = "compare.html"


def compare(runs: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str] = COMPARISON_FILE) -> Path:
    """Write one page with the settings that differ, the curves and the samples of runs, and return its path.

    Each of `runs` is a run's folder, or a folder of runs. Only an earlier comparison is overwritten.
    """
    page = Path(os.path.abspath(output))
    if page.is_dir() or page.suffix.lower() not in (".html", ".htm"):
        raise ConfigError("--output", f"{page} must be the name of an .html file.")
    if page.exists() and MARK.encode() not in page.read_bytes():
        raise ConfigError("--output", f"{page} exists, and is not a comparison of h3core's. Choose another name.")
    given = [runs] if isinstance(runs, str | os.PathLike) else runs
    folders = list(dict.fromkeys(folder for path in given for folder in runs_in(Path(os.path.abspath(path)))))
    if not folders:
        raise ConfigError("", "Give the folders of the runs to compare.")
    write_comparison(page, [opened(folder, name) for folder, name in zip(folders, short_names(folders), strict=True)])
    return page


def is_run(folder: Path) -> bool:
    return folder.is_dir() and (
        read_results(folder) is not None or (is_run_folder(folder) and (folder / "config.yaml").is_file())
    )


def runs_in(path: Path) -> list[Path]:
    """Find the run in a folder, and those in its subfolders, as a sweep or a bundle has them."""
    inside = (folder for pattern in ("*", f"{BUNDLE_RUNS}/*", f"{BUNDLE_RUNS}/*/*") for folder in path.glob(pattern))
    found = list(filter(is_run, [path, *sorted(inside, key=lambda folder: in_number_order(str(folder)))]))
    if not found:
        problem = "is not the folder of a run, and has no runs in it" if path.exists() else "does not exist"
        raise ConfigError("", f"{path} {problem}. Give each run's output_dir.")
    return found


def short_names(folders: Sequence[Path]) -> list[str]:
    """Name the folders by as few of their last parts as tell them apart."""
    for count in range(1, max(len(folder.parts) for folder in folders)):
        if len(set(names := ["/".join(folder.parts[-count:]) for folder in folders])) == len(folders):
            return names
    return list(map(str, folders))


def opened(folder: Path, name: str) -> ComparedRun:
    """Read a run by its results.json, which needs none of its code. An earlier version's run has only its config."""
    if results := read_results(folder):
        values = read_yaml(folder / "config.yaml") if (folder / "config.yaml").is_file() else {}
        return ComparedRun(name, folder, flatten(values), results)
    config, _ = open_run(folder, ())
    (best, problem), step = verdict_on(config, folder), max(saved_steps(config, folder), default=0)
    results = {"status": "completed" if step == config.max_train_steps else "stopped", "step": step}
    results |= {"best_step": best and best.step, "best_step_reason": best.rule if best else problem}
    return ComparedRun(name, folder, flatten(parse_yaml(config_text(config))), results)
