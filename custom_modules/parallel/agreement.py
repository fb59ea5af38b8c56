"""Let the processes share a validation, and agree on a failure.

They meet at checks: those that share weights or rows before each transformer pass, and all of them wherever results
are put together. A process that fails goes straight to the next check, where the others learn of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from h3core.custom_modules.parallel.collectives import gather, gather_on_first, largest
from h3core.custom_modules.parallel.processes import Processes
from h3core.errors import H3Error, TrainingError

Item = TypeVar("Item")
Result = TypeVar("Result")
KNOWN_TO_ALL = "h3core_known_to_all"  # an attribute, since the error keeps its own class


class FailedElsewhere(H3Error):
    """Another process has failed, and all know of it."""


class FailedInGroup(H3Error):
    """A process that shares weights or rows with this one has failed. The other replicas have yet to hear."""


class OutOfStep(TrainingError):
    """A process failed where the others cannot reach a check, so the run cannot go on."""


@contextmanager
def failing_together() -> Iterator[None]:
    """Open a scope for work that needs no other process. If it fails on one, all raise, and can still save together."""
    try:
        yield
    except Exception as error:
        largest([True])
        vars(error)[KNOWN_TO_ALL] = True
        raise
    if any(largest([False])):
        failure = FailedElsewhere("Another process of this run has failed; see its output.")
        vars(failure)[KNOWN_TO_ALL] = True
        raise failure


def is_known_to_all(error: BaseException) -> bool:
    return KNOWN_TO_ALL in vars(error)


def check_group(processes: Processes, failed: bool = False) -> None:
    if processes.replica_group is not None and any(largest([failed], processes.replica_group)) and not failed:
        raise FailedInGroup


def check_all(processes: Processes, place: str, failure: str | None = None) -> None:
    """Raise FailedElsewhere if another process has failed, or is at another `place`."""
    if processes.count == 1:
        return
    reports = gather((place, failure))
    failures = [f"process {rank}: {text}" for rank, (_, text) in enumerate(reports) if text]
    if failure is None and (failures or len({place for place, _ in reports}) > 1):
        raise FailedElsewhere("; ".join(failures) or "the processes did not all take the same steps")


def divide(
    processes: Processes, items: Sequence[Item], work: Callable[[Item], Result], *, everywhere: bool = True
) -> list[Result]:
    """Have each replica do its share of the items, and return all results in order.

    Unless they are wanted `everywhere`, only the first process gets them.
    """
    own = [work(item) for item in processes.share_of(items)]
    if processes.replicas == 1:
        return own
    check_group(processes)
    check_all(processes, f"results of {len(items)} items")
    leads = processes.rank % processes.replica_size == 0
    shares = (gather if everywhere else gather_on_first)(own if leads else [])[:: processes.replica_size]
    return [shares[index % len(shares)][index // len(shares)] for index in range(len(items))] if shares else []


def in_rounds(processes: Processes, items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """Cut the items into rounds of one for each replica, so that `divide` returns only a few results at a time."""
    for start in range(0, len(items), processes.replicas):
        yield items[start : start + processes.replicas]


@contextmanager
def agreeing(processes: Processes, transformer: torch.nn.Module) -> Iterator[None]:
    """A scope that all processes leave together: normally, or each with an exception.

    Only after OutOfStep can they not go on.
    """
    in_pass = False

    def enter_pass(*_: object) -> None:
        nonlocal in_pass
        check_group(processes)
        in_pass = processes.replica_group is not None

    def leave_pass(*_: object) -> None:
        nonlocal in_pass
        in_pass = False

    try:
        with (
            transformer.register_forward_pre_hook(enter_pass, prepend=True),
            transformer.register_forward_hook(leave_pass),
        ):
            yield
        check_group(processes)
    except FailedElsewhere:
        raise
    except FailedInGroup:
        check_all(processes, "the end")
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if in_pass:  # the others are waiting in one of its collectives
            raise OutOfStep(f"Process {processes.rank} failed within a pass that others share: {cause}") from error
        check_group(processes, failed=True)
        check_all(processes, "the end", cause)
        raise
    check_all(processes, "the end")
