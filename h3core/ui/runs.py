"""The runs in the folder, whoever started them: how each stands, and what can be done with it."""

from __future__ import annotations

import filecmp
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from h3core.config.schema import to_plain
from h3core.engine.compare import opened
from h3core.engine.output import requests
from h3core.engine.output.checkpoints import numbered, step_of
from h3core.errors import H3Error
from h3core.evaluation.status import RESULTS_FILE, read_results
from h3core.files import copy_file, once_per_file
from h3core.reporting.run_log import LOG_FILE
from h3core.reporting.samples import SavedSample, read_samples
from h3core.ui.configs import config_at, newest_first
from h3core.ui.folder import Folder, Refused, changed_at
from h3core.ui.jobs import KILLED, Job, Jobs, tail_of
from h3core.weights.comfyui.folders import local_path
from h3core.weights.lora_file import COMFYUI_FILE

MOST_TRIES = 12  # that are shown


@once_per_file()
def results_without_file(config: Path) -> dict[str, Any]:
    """Work out how a run stands that an earlier version wrote, or that has written no results yet."""
    with suppress(H3Error):
        return dict(opened(config.parent, "").results) if any(config.parent.glob("checkpoints/step-*")) else {}
    return {}


@dataclass
class Run:
    name: str
    path: Path
    jobs: Jobs
    own_config: Path | None = None  # the user's file, which names this folder as its output_dir

    @cached_property
    def job(self) -> Job | None:
        return self.jobs.find("train", self.name)

    @cached_property
    def results(self) -> dict[str, Any]:
        has_config = (stored := self.path / "config.yaml").is_file()
        return read_results(self.path) or (results_without_file(stored) if has_config else {})

    @cached_property
    def config(self) -> Path | None:
        """The config to go on with. The run's own copy has the overrides that it was started with."""
        files = [path for path in (self.own_config, self.path / "config.yaml") if path and path.is_file()]
        values = [config and to_plain(config.loaded) for config in map(config_at, files)] if len(files) > 1 else []
        return files[0] if values and values[0] == values[1] else max(files, key=changed_at, default=None)

    @property
    def can_start(self) -> bool:
        """A finished run can go on only if its config has been changed since."""
        is_done = self.state == "finished" and changed_at(self.config or self.path) <= changed_at(
            self.path / RESULTS_FILE
        )
        return bool(self.config) and not self.is_active and not is_done

    @property
    def changed(self) -> float:
        files = (self.path / RESULTS_FILE, self.path / LOG_FILE, self.own_config or self.path)
        return max(*map(changed_at, files), self.job.record["created"] if self.job else 0)

    @cached_property
    def job_is_newer(self) -> bool:
        """Whether the results are those of an attempt before the job."""
        began = self.job and (self.job.time_of("started") or self.job.time_of("job.json"))
        return bool(began and began > changed_at(self.path / RESULTS_FILE))

    @cached_property
    def job_has_failed(self) -> bool:
        """Whether the job's failure is the last thing that happened. A refused run writes no results."""
        since = max(changed_at(path) for path in (self.path / RESULTS_FILE, self.config or self.path))
        return bool(self.job and self.job.state == "failed" and self.job.time_of("exit.json") >= since)

    @cached_property
    def state(self) -> str:
        job, is_running = self.job if self.job and self.job.is_alive else None, requests.is_running(self.path)
        status = self.results.get("status") or ("training" if (self.path / LOG_FILE).exists() else "not started")
        if not (job or is_running):
            if status == "training" and self.job and self.job.state == "stopped" and not self.results:
                return "stopped"
            names = {"training": "interrupted", "completed": "finished"}
            return "failed" if self.job_has_failed else names.get(status, status)
        if job and job.state == "queued" and not is_running:
            return "queued"
        if (is_running and (self.path / requests.STOP).exists()) or (job and job.time_of("stop")):
            return "stopping"
        if not self.results or (job and self.job_is_newer):
            return "preparing"
        # Its process takes a moment to end. Without a job, that looks like a resumed run before its first report.
        is_ending = job or time.time() - changed_at(self.path / RESULTS_FILE) < 5
        return {"completed": "finished"}.get(status, status) if is_ending or status == "training" else "preparing"

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "preparing", "training", "stopping")

    @property
    def error(self) -> str | None:
        if self.state == "failed" and self.job and self.job_has_failed:
            return self.job.error
        return {"failed": self.results.get("error"), "interrupted": KILLED}.get(self.state)

    @property
    def log(self) -> str:
        """The run's own log. Until it writes that, and if it is refused, only its job has something to say."""
        own = self.path / LOG_FILE
        if self.job and self.job.state != "done" and changed_at(own) < self.job.time_of("started"):
            return self.job.log
        return tail_of(own)

    def start(self) -> None:
        if self.config is None:
            raise Refused(f"{self.name} has no config, so it cannot be started.")
        config = config_at(self.config)
        if config is None or config.output_dir != self.path:
            raise Refused(f"{self.config.name} must have output_dir: {self.name} to be started from here.")
        if self.job and self.state in ("stopped", "finished", "failed"):
            self.job.wait()  # its results are written a moment before its process ends
        if not self.is_active:
            self.jobs.submit("train", self.name, [["train", f"--config={self.config}"]])

    def stop(self) -> None:
        """Have the run save and stop after its step. Before its first step there is nothing to save."""
        if self.job and self.job.is_alive and self.state in ("queued", "preparing"):
            self.job.stop()
        elif requests.is_running(self.path):
            (self.path / requests.STOP).touch()

    def sample_now(self) -> None:
        if self.state != "training":
            raise Refused("The run is not training now.")
        (self.path / requests.SAMPLE).touch()

    @cached_property
    def lora_step(self) -> int | None:
        """The best step, or else the last one that has a LoRA."""
        steps = list(map(step_of, numbered(self.path / "loras")))
        return self.results.get("best_step") if self.results.get("best_step") in steps else max(steps, default=None)

    def loras(self) -> list[Path]:
        """List that step's files for ComfyUI, one for each adapter."""
        plain = sorted((self.path / "loras" / f"step-{self.lora_step}").rglob(COMFYUI_FILE)) if self.lora_step else []
        return [next(path.parent.glob(f"*-step-{self.lora_step:06d}.safetensors"), path) for path in plain]

    def copy_to_comfyui(self, comfyui: str) -> list[Path]:
        root = Path(os.path.abspath(local_path(comfyui.strip(), self.jobs.folder.root)))
        places = (
            root / "models" / "loras",
            root / "ComfyUI" / "models" / "loras",
            root / "loras",
            *[root] * (root.name == "loras"),
        )
        if not comfyui.strip() or (loras := next(filter(Path.is_dir, places), None)) is None:
            raise Refused(f"{comfyui!r} has no folder models/loras. Give ComfyUI's folder.")
        copies = []
        for file in map(self.jobs.folder.inside, self.loras()):
            name = f"{self.path.name}-step-{self.lora_step:06d}.safetensors" if file.name == COMFYUI_FILE else file.name
            if not os.path.lexists(copy := loras / name):
                copy_file(file, copy)
            elif not filecmp.cmp(file, copy, shallow=False):
                raise Refused(f"{copy} is another LoRA, and stays. Rename it, and copy again.", 409)
            copies.append(copy)
        return copies

    def tries(self) -> list[SavedSample]:
        """List the newest results of `sample`."""
        records = sorted(self.path.glob("samples/**/samples.json"), key=changed_at, reverse=True)[:MOST_TRIES]
        return [sample for record in records for sample in read_samples(record.parent)][:MOST_TRIES]


def find_runs(folder: Folder, jobs: Jobs) -> dict[str, Run]:
    """Find the runs by name, the latest first. A config that has not been started counts too."""
    found = folder.search()
    runs = {path: Run(folder.name_of(path), path, jobs) for path in found.runs}
    for config in newest_first(found.configs):
        if config.output_dir.is_relative_to(folder.root) and not any(
            config.output_dir in path.parents for path in found.runs
        ):
            run = runs.setdefault(config.output_dir, Run(folder.name_of(config.output_dir), config.output_dir, jobs))
            run.own_config = run.own_config or config.path
    return {run.name: run for run in sorted(runs.values(), key=lambda run: -run.changed)}
