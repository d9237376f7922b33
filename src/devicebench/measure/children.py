"""The runner for measured child processes, each of which has a log and a time limit."""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from devicebench.devices.fork_servers import serving
from devicebench.errors import UNEXPLAINED, UserError, error_in, is_machine_failure
from devicebench.study.model import Cell, Study

LONGEST_SECONDS = 24 * 3600.0
"""The time limit of a child that is given a longer one, since a process cannot be waited for without end."""


@dataclass(frozen=True)
class ChildExit:
    """The way in which a child process ended."""

    status: int
    """The exit status, or the negated number of the signal that ended the process."""
    cause: str = ""
    """The cause of the failure, which is empty after a success."""

    @property
    def failed(self) -> bool:
        return self.status != 0

    @property
    def was_killed(self) -> bool:
        """Return whether the child got SIGKILL, as a process does when memory runs out."""
        return self.status == -signal.SIGKILL


@dataclass(frozen=True)
class ChildRunner:
    """A runner of scripts on a study's devices. It starts each script as a process of its own."""

    study: Study
    start: Callable[..., int]
    """The function that `serving` yields."""

    def run_stage(self, script: Path, cell: Cell, argument: object, log: Path, timeout: float) -> ChildExit:
        """Run a stage's script, whose arguments are the stored copy of the study, a cell's name and one more."""
        stored_study = self.study.layout.frozen(self.study.key)
        return self.run([script, stored_study, cell.name, argument], cell.device, log, timeout)

    def run(self, command: Sequence[object], device: str, log: Path, timeout: float) -> ChildExit:
        """Run a script and its arguments with the threads of the named device, and return how it ended.

        A child that takes longer than `timeout` is killed, and TimeoutExpired is raised. A failure of the machine is
        raised as a UserError, since it may pass and must never be stored as a result.
        """
        threads = _threads(self.study, device)
        with log.open("wb") as output:
            status = self.start(command, threads, stdout=output, stderr=output, timeout=min(timeout, LONGEST_SECONDS))
        if status == 0:
            return ChildExit(status)
        cause = _cause_of_failure(status, log)
        if is_machine_failure(cause):
            raise UserError(cause)
        return ChildExit(status, cause)


@contextmanager
def child_runner(study: Study, devices: Iterable[str]) -> Iterator[ChildRunner]:
    """Yield a runner that is ready to start children on the named devices."""
    thread_counts = [_threads(study, device) for device in devices]
    with serving(thread_counts) as start:
        yield ChildRunner(study, start)


def _threads(study: Study, device: str) -> int:
    return study.devices[device].settings.threads or 1


def _cause_of_failure(status: int, log: Path) -> str:
    """Return the error message in a child's log, or what its exit status tells if there is none."""
    message = error_in(log.read_text(errors="replace"))
    if message:
        return message
    if status == -signal.SIGKILL:
        return UNEXPLAINED
    return f"it ended with status {status}"
