"""Run h3core's commands as processes of their own, which outlive the server. Those that need the card take turns.

A job is a folder. `python -m h3core.ui.jobs` waits for its turn, runs its commands and records how they ended.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from h3core.engine.output.requests import is_running
from h3core.files import digest, read_json, remove, write_json
from h3core.ui.folder import Folder, changed_at

PYTHON = [sys.executable, "-P", "-m"]  # -P: a file in the folder must not stand in for a package
BAR = re.compile(r"(?P<title>[A-Z][^:|\n]*): +(?P<percent>\d+)%\|[^|]*\| *(?P<count>\S+) \[[^\]]*\]")
KILLED = "It ended without a message, as when the machine restarts or runs out of RAM. Start it again to continue."
LOG_BYTES = 200_000
FROM_THE_TERMINAL = {"creationflags": 0x08000200} if os.name == "nt" else {"start_new_session": True}  # no window


def tail_of(path: Path) -> str:
    """Read the end of a log. Of each progress bar, only its last state is kept."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - LOG_BYTES))
        lines = file.read().decode(errors="replace").replace("\r\n", "\n").split("\n")
        return "\n".join(filter(None, (line.rstrip().rpartition("\r")[2] for line in lines)))
    return ""


class Job:
    def __init__(self, path: Path) -> None:
        self.path, self.record = path, read_json(path / "job.json") or {}
        self.kind, self.target = self.record.get("kind"), self.record.get("target")
        self.is_alive = False
        with suppress(psutil.Error, KeyError):
            process = psutil.Process(self.record["pid"])
            is_same = abs(process.create_time() - self.record["created"]) < 60  # a number is used again later
            self.is_alive = is_same and process.status() != psutil.STATUS_ZOMBIE
        self.code = read_json(path / "exit.json")
        self.is_alive = self.is_alive and self.code is None

    @property
    def state(self) -> str:
        if self.is_alive:
            return "running" if self.time_of("started") else "queued"
        if self.code != 0 and (self.time_of("stop") or self.code in (130, 143)):
            return "stopped"
        return "done" if self.code == 0 else "failed"

    def time_of(self, file: str) -> float:
        return changed_at(self.path / file)

    @property
    def log(self) -> str:
        return tail_of(self.path / "log.txt")

    def output(self, command: str) -> str:
        """What one of its commands printed."""
        return tail_of(self.path / f"{command}.txt")

    @property
    def progress(self) -> dict[str, str] | None:
        """The `title`, `percent` and `count` of its latest progress bar."""
        return next((bar.groupdict() for bar in reversed(list(BAR.finditer(self.log[-4000:])))), None)

    @property
    def warnings(self) -> list[str]:
        """The first line of each warning, or all of one that stands between rules."""
        found = re.findall(r"^warning: (?:\n=+\n((?s:.*?))\n=+$|(.+))", self.log, flags=re.MULTILINE)
        return list(dict.fromkeys(loud or plain for loud, plain in found))

    @property
    def error(self) -> str:
        *earlier, last = re.split(r"^error: ", self.log, flags=re.MULTILINE)
        if earlier or (self.code == 1 and last):
            return last if earlier else f"{last.splitlines()[-1]}\nThe log has the whole error."
        return KILLED

    def stop(self) -> None:
        (self.path / "stop").touch()

    def wait(self) -> None:
        """Wait up to ten seconds for it to end."""
        for _ in range(100):
            if not Job(self.path).is_alive:
                return
            time.sleep(0.1)


class Jobs:
    def __init__(self, folder: Folder, environment: Mapping[str, str]) -> None:
        self.folder, self.environment, self.home = folder, environment, folder.state / "jobs"

    def all(self) -> list[Job]:
        jobs = (Job(path.parent) for path in self.home.glob("*/job.json"))
        return sorted((job for job in jobs if job.record), key=lambda job: job.record["created"])

    def find(self, kind: str, target: str) -> Job | None:
        job = Job(self.home / digest(kind, target))
        return job if job.record else None

    def is_card_busy(self, waiting: Job | None = None) -> bool:
        """Whether a run or a long job has the card. A job that is `waiting` also lets earlier short ones finish."""
        jobs = (job.record for job in self.all() if job.is_alive and job.record["uses_card"])
        is_taken = any(job["created"] < waiting.record["created"] if waiting else job["waits"] for job in jobs)
        return is_taken or any(map(is_running, self.folder.search().runs))

    def submit(self, kind: str, target: str, commands: Sequence[Sequence[str]], waits: bool = True) -> bool:
        """Start a job, or queue it. If that job is already going on, do nothing and return False.

        Unless it `waits`, it starts at once, and does without the card if that is busy.
        """
        path, environment = self.home / digest(kind, target), dict(self.environment)
        environment |= {"H3CORE_PROGRESS_SECONDS": "2", "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"}
        uses_card = waits or not self.is_card_busy()
        if not uses_card:  # measuring the card could take the memory of a run
            environment["CUDA_VISIBLE_DEVICES"] = ""
        self.home.mkdir(parents=True, exist_ok=True)
        with FileLock(self.home / "lock"):
            if Job(path).is_alive:
                return False
            remove(path)
            path.mkdir()
            with (path / "log.txt").open("ab") as log:
                options: dict[str, Any] = {
                    "stdin": subprocess.DEVNULL,
                    "stdout": log,
                    "stderr": log,
                    **FROM_THE_TERMINAL,
                }
                worker = subprocess.Popen(
                    [*PYTHON, __spec__.name, path], cwd=self.folder.root, env=environment, **options
                )
            threading.Thread(target=worker.wait, daemon=True).start()
            record = {"kind": kind, "target": target, "commands": commands, "uses_card": uses_card, "waits": waits}
            write_json(path / "job.json", record | {"pid": worker.pid, "created": time.time()})
        return True


def work(path: Path) -> int:
    """Run a job's commands when its turn has come, and return the exit code."""
    jobs = Jobs(Folder(Path.cwd()), os.environ)
    with FileLock(jobs.home / "lock"):  # until its record is written
        job = Job(path)
    while job.record["waits"] and not job.time_of("stop") and jobs.is_card_busy(job):
        time.sleep(1)
    (path / "started").touch()
    for arguments in job.record["commands"]:
        if job.time_of("stop"):
            return 130
        with (path / f"{arguments[0]}.txt").open("wb") as output:
            command = subprocess.Popen([*PYTHON, "h3core", *arguments], stdout=output)
        while command.poll() is None and not job.time_of("stop"):
            time.sleep(0.2)
        command.terminate()  # which does nothing once it has ended
        if code := command.wait():
            return code
    return 0


if __name__ == "__main__":
    write_json(Path(sys.argv[1], "exit.json"), work(Path(sys.argv[1])))
