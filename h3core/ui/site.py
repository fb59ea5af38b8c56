"""What all requests share: the folder, its jobs, and the datasets that are open."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from flask import current_app, request

from h3core.ui.checks import Checks
from h3core.ui.configs import newest_first
from h3core.ui.datasets import Dataset
from h3core.ui.folder import Folder, Refused
from h3core.ui.jobs import Jobs
from h3core.ui.runs import Run, find_runs


class Site:
    def __init__(self, root: Path, environment: Mapping[str, str]) -> None:
        self.folder = Folder(root)
        self.jobs = Jobs(self.folder, environment)
        self.open: dict[Path, Checks] = {}

    def checks(self, name: str) -> Checks:
        if (path := self.folder.inside(name)) not in self.open:
            if not name or not path.exists():
                raise Refused(f"There is no dataset {name!r}.", 404)
            checks = Checks(Dataset(self.folder, self.folder.name_of(path)))
            self.find_trainers(checks.dataset)
            self.open.setdefault(path, checks)
        return self.open[path]

    def find_trainers(self, dataset: Dataset) -> None:
        """Have a dataset read and checked with the settings of the newest config that trains on it."""
        configs = (config.loaded for config in newest_first(self.folder.search().configs) if config.loaded)
        own = ([t for t in config.trainers if Path(t.dataset_name).resolve() == dataset.path] for config in configs)
        dataset.trainers = list(next(filter(None, own), []))

    def runs(self) -> dict[str, Run]:
        return find_runs(self.folder, self.jobs)

    def run(self, name: str) -> Run:
        if (run := self.runs().get(name)) is None:
            raise Refused(f"There is no run {name!r}.", 404)
        return run


def site() -> Site:
    own: Site = current_app.extensions["h3core"]
    return own


def given(key: str) -> str:
    """Read a field of a request's form or address."""
    return request.values.get(key, "").replace("\r\n", "\n")


def flags(**values: str) -> list[str]:
    """Make the flags for those values that are filled in. With `=`, no text can be taken for another flag."""
    return [f"--{key.replace('_', '-')}={value.strip()}" for key, value in values.items() if value.strip()]


def trigger_flags() -> list[str]:
    return [flag for word in given("triggers").split(",") for flag in flags(trigger=word)]
