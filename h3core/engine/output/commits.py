"""The commits on the hub that a run began with. It uses the same ones when it is resumed, sampled or exported."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

from h3core.custom_modules.parallel.collectives import gather
from h3core.custom_modules.parallel.processes import Processes
from h3core.data.cache.store import Cache
from h3core.engine.config import RunConfig
from h3core.engine.output.checkpoints import STATE, all_checkpoints
from h3core.engine.output.marker import HUB_COMMITS, RUN_MARKER, read_record
from h3core.errors import ConfigError
from h3core.weights.commits import COMMIT, chosen_commits, using_commits


def using_recorded_commits(config: RunConfig, folder: Path) -> AbstractContextManager[None]:
    """Return a scope in which the hub is read at the commits that the run in `folder` or its bundle began with."""
    # A copy of a run often lacks the hidden marker, so its checkpoints have the commits too.
    files = [folder / RUN_MARKER, *(path / STATE for path in reversed(all_checkpoints(folder / "checkpoints")))]
    if config.resume_from_checkpoint:
        files.append(Path(config.resume_from_checkpoint, STATE))
    recorded = (own for file in files if isinstance(own := read_record(file).get(HUB_COMMITS), dict))
    bundle = Cache(config.cache_dir).bundle
    commits = (bundle.hub_commits if bundle else {}) | next(recorded, {})
    return using_commits({label: sha for label, sha in commits.items() if COMMIT.fullmatch(str(sha))})


def check_same_commits(processes: Processes) -> None:
    """Refuse to go on if the processes found different commits. Each one asks the hub separately."""
    everyone = gather(chosen_commits()) if processes.count > 1 else []
    for label in {label for commits in everyone for label in commits}:
        if len(found := {commits[label] for commits in everyone if label in commits}) > 1:
            problem = f"The processes found different commits of {label} on the hub: {', '.join(sorted(found))}."
            raise ConfigError("", f"{problem} Start the run again, or set `revision` to one of them.")
