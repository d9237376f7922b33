"""Starting each timing as a process of its own."""

import ctypes
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from devicebench.launcher import serving

PR_SET_PDEATHSIG = 1

RunScript = Callable[[Sequence[object], int, Path, float], int]
"""Given the command, its threads, its log and the seconds after which it is killed and TimeoutExpired is raised."""


@contextmanager
def script_runner(thread_counts: Iterable[int]) -> Iterator[RunScript]:
    with serving(thread_counts) as start:

        def run(command: Sequence[object], threads: int, log: Path, timeout: float) -> int:
            with log.open("wb") as output:
                return start(
                    command, threads, stdout=output, stderr=output, timeout=timeout, preexec_fn=_die_with_parent
                )

        yield run


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
