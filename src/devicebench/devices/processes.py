"""Ways to tie a process's life to its parent's, and to do work in such a child."""

import ctypes
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import psutil

Result = TypeVar("Result")
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def die_with_parent(parent: int, how: signal.Signals = signal.SIGKILL) -> None:
    """Have this process get the signal when `parent` ends (on Linux only), or at once if it has ended already."""
    set_process_option(PR_SET_PDEATHSIG, how)
    if os.getppid() != parent:
        signal.raise_signal(how)


def adopt_orphans() -> None:
    """Have orphans become our children, also those with a session of their own, as torchrun's ranks have."""
    set_process_option(PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    """Kill every process below this one."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def end_descendants() -> None:
    """Kill and collect this process's children, and the orphans that become its children, until none is left."""
    with suppress(ChildProcessError):  # Waiting raises this once there are no children.
        while True:
            ended, _ = os.waitpid(-1, os.WNOHANG)
            if not ended:
                kill_descendants()
                os.wait()


def set_process_option(option: int, value: int) -> None:
    """Call prctl(2), on Linux only."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


@cache
def freeze_imports() -> None:
    """Keep the collector from scanning all that exists so far. A fork of a process that has done so does nothing.

    Importing torch makes a million long-lived objects. Even counting them takes longer than a short timing's set-up.
    """
    gc.freeze()


def process_namespace() -> str:
    """Return a name that is the same for all processes that see each other's numbers."""
    with suppress(OSError):
        return str(Path("/proc/self/ns/pid").readlink())
    return ""


def shell_status(wait_status: int) -> int:
    """Return an exit status as a shell gives it, where a death by signal is 128 plus the signal's number."""
    status = os.waitstatus_to_exitcode(wait_status)
    if status < 0:
        return 128 - status
    return status


def result_of_a_child(work: Callable[[], Result], most_seconds: float) -> Result | None:
    """Return what a function gives in a forked copy of this process, or None if that crashes or takes too long."""
    context, parent = multiprocessing.get_context("fork"), os.getpid()
    receiving, sending = context.Pipe(duplex=False)

    def work_and_send() -> None:
        die_with_parent(parent)
        sending.send(work())

    child = context.Process(target=work_and_send)
    child.start()
    sending.close()
    try:
        return receiving.recv() if receiving.poll(most_seconds) else None
    except EOFError:
        return None
    finally:
        child.kill()
        child.join()
        receiving.close()


def call_tied_to_us(command: Sequence[str], timeout: float | None = None, **options: Any) -> int:
    """Run a command as `subprocess.call` does, in a child that dies with this process, and return its exit status."""
    with subprocess.Popen(command, preexec_fn=partial(die_with_parent, os.getpid()), **options) as child:
        try:
            # With a time limit subprocess polls, which disturbs a timed child and notices its end late.
            return int(psutil.Process(child.pid).wait(timeout and max(0.0, timeout)))
        except psutil.TimeoutExpired as expired:
            raise subprocess.TimeoutExpired(command, expired.seconds) from None
        finally:
            child.kill()
