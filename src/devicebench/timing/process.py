"""Starting a script as a process of its own."""

import ctypes
import signal
import subprocess
import sys
from pathlib import Path

PR_SET_PDEATHSIG = 1


def run_script(script: Path, arguments: list[str], log: Path, timeout: float) -> int:
    """Waits, and returns its exit code. After `timeout` seconds it is killed, and TimeoutExpired is raised."""
    with log.open("wb") as output:
        command = [sys.executable, str(script), *arguments]
        return subprocess.run(
            command, stdout=output, stderr=output, timeout=timeout, preexec_fn=_die_with_parent, check=False
        ).returncode


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
