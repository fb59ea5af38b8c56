"""Choose the commit from which a name on the hub is read, once for each run.

A branch such as `main` can move at any time. To follow it would change a model in the middle of a run, fetch unchanged
weights again where the hub's cache has no links (as on Windows), and hide them from a later run that is offline.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors

from h3core.files import digest, write_text

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
COMMIT = re.compile(r"[0-9a-f]{40}")


class HubPath(NamedTuple):
    repo: str
    revision: str | None = None
    path: str = ""  # of a file or folder in the repository

    @property
    def label(self) -> str:
        """Its name in a run's record of commits."""
        return f"{self.repo}/{self.path}".rstrip("/") + f"@{self.revision or 'main'}"

    def contains(self, file: str) -> bool:
        return file == self.path or file.startswith(f"{self.path.rstrip('/')}/".lstrip("/"))


_chosen: list[dict[str, str]] = [{}]  # commits by label: the process's, and those of each open scope


@contextmanager
def using_commits(recorded: Mapping[str, str] | None = None) -> Iterator[None]:
    """Open the scope of one run. It uses the `recorded` commits, and chooses any other commit only once."""
    _chosen.append(dict(recorded or {}))
    try:
        yield
    finally:
        _chosen.pop()


def chosen_commits() -> dict[str, str]:
    """Return the commits that the open scope has chosen, in the form that `using_commits` takes."""
    return dict(_chosen[-1])


def at_commit(location: HubPath) -> HubPath:
    """Pin a location to its commit. If neither the hub nor its cache knows one, return it unchanged."""
    if COMMIT.fullmatch(location.revision or ""):
        return location
    commit = _chosen[-1].get(location.label) or choose_commit(location)
    if commit is None:
        return location
    _chosen[-1][location.label] = commit
    return location._replace(revision=commit)


def choose_commit(location: HubPath) -> str | None:
    """Choose the branch's newest commit, and link into it each downloaded file that has not changed.

    Without the hub, or where those files cannot be linked, it is the commit from which this machine has the most.
    """
    notes = Notes(location)
    known = notes.commits()
    fullest = max(known, key=lambda commit: len(downloaded_files(location, commit)), default=None)
    try:
        newest = str(huggingface_hub.model_info(location.repo, revision=location.revision, timeout=TIMEOUT_SECONDS).sha)
        for earlier in known:
            carry_over(location, earlier, newest)
    except Exception:  # the hub's client raises many kinds; a download that needs the hub will report it
        return fullest
    notes.write(newest, fullest or newest)
    return newest


def carry_over(location: HubPath, earlier: str, newest: str) -> None:
    """Give the newest commit's folder a link to each file of an earlier commit that has not changed."""
    files = sorted(downloaded_files(location, earlier) - downloaded_files(location, newest))
    if not files:
        return
    try:
        before = file_digests(HubPath(location.repo, earlier))
    except errors.RevisionNotFoundError:  # the history was rewritten
        return
    now = file_digests(HubPath(location.repo, newest))
    same = [file for file in files if file in now and before.get(file) == now[file]]
    for file in same:
        source, target = (snapshot_folder(location.repo, commit) / file for commit in (earlier, newest))
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # another process was faster
            if source.is_symlink():
                target.symlink_to(source.readlink())
            else:
                target.hardlink_to(source)  # which takes no room, and needs no special rights on Windows
    if changed := [file for file in files if file in now and file not in same]:
        logger.warning("%s has changed on the hub, so a new run will use its new %s.", location.repo, changed[0])


def downloaded_files(location: HubPath, commit: str) -> set[str]:
    snapshot = snapshot_folder(location.repo, commit)
    paths = (file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file())
    return set(filter(location.contains, paths))


def file_digests(location: HubPath) -> dict[str, str]:
    """The content hash of each file under a folder on the hub, by its path."""
    listed = huggingface_hub.list_repo_tree(
        location.repo, location.path or None, revision=location.revision, recursive=True
    )
    files = (file for file in listed if isinstance(file, huggingface_hub.RepoFile))
    return {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}


def cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def snapshot_folder(repo: str, commit: str) -> Path:
    return cache_folder(repo) / "snapshots" / commit


class Notes:
    """The commits that a name has stood for, kept as references in the hub's cache, where they are not pruned."""

    def __init__(self, location: HubPath) -> None:
        self.repo, folder = location.repo, cache_folder(location.repo) / "refs"
        self.newest, self.fullest = (folder / "h3core" / f"{digest(location.label)}-{n}" for n in ("newest", "fullest"))
        self.branch = folder / (location.revision or "main")  # other programs move this one

    def commits(self) -> list[str]:
        """List the recorded commits, the newest first."""
        files = (file for file in (self.newest, self.fullest, self.branch) if file.is_file())
        return list(dict.fromkeys(filter(COMMIT.fullmatch, (file.read_text(errors="replace") for file in files))))

    def write(self, newest: str, fullest: str) -> None:
        with suppress(OSError):  # a cache that cannot be written goes without them
            snapshot_folder(self.repo, newest).mkdir(parents=True, exist_ok=True)
            write_text(self.fullest, fullest)
            write_text(self.newest, newest)
            if not self.branch.exists():  # so that other programs find the files offline
                write_text(self.branch, newest)
