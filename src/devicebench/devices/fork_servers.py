"""The owner's side of the fork servers, which starts and stops them and runs scripts through them."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from devicebench.devices import fork_client
from devicebench.devices.processes import call_tied_to_us

READY = "ready"
"""The last line that a server prints before it takes clients."""
PRELOADED = (
    *("torch", "torchvision", "torch._dynamo", "devicebench.pipeline.stage", "devicebench.measure.check"),
    *("devicebench.measure.tune", "devicebench.measure.train", "devicebench.measure.memory_advice"),
    *("devicebench.measure.evaluate", "devicebench.measure.probe", "devicebench.measure.time_cell"),
)
"""The modules that a server imports: little more than a fresh training job does, as all count towards its memory."""
THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "GOTO_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS"),
)
"""The variables that Snakemake sets for a job. Libraries read them on import, so each count needs its own server."""


class Servers(NamedTuple):
    """The servers that were asked for."""

    folder: Path
    """The folder of their sockets."""
    declined: dict[int, str]
    """The reason for each thread count that has no server. Its jobs start afresh."""


def with_threads(environment: Mapping[str, str], threads: int) -> dict[str, str]:
    """Return a copy of the environment that tells every library to use this many threads."""
    return {**environment, **dict.fromkeys(THREAD_VARIABLES, str(threads))}


def client_command(file: str | Path = fork_client.__file__) -> list[str]:
    """Return the words that go before a script and its arguments, to run it through a server."""
    return [sys.executable, "-I", "-S", str(file)]


@contextmanager
def running(
    thread_counts: Iterable[int], environment: Mapping[str, str], modules: Sequence[str] = PRELOADED
) -> Iterator[Servers]:
    """Run a server for each count, in the jobs' environment. All have finished importing when the block starts."""
    counts = set(thread_counts)
    if not counts or sys.platform != "linux":
        yield Servers(Path(os.devnull), dict.fromkeys(counts, "forking is safe on Linux only"))
        return
    with tempfile.TemporaryDirectory(prefix="devicebench-") as name, ExitStack() as stack:
        folder = Path(name)
        processes = {}
        for threads in counts:
            process = _start_server(folder / str(threads), with_threads(environment, threads), modules)
            processes[threads] = stack.enter_context(process)
            stack.callback(process.terminate)
        declined = {}
        for threads, process in processes.items():
            answer = _last_line(process)
            if answer != READY:
                declined[threads] = answer
        yield Servers(folder, declined)


def _start_server(address: Path, environment: Mapping[str, str], modules: Sequence[str]) -> subprocess.Popen[str]:
    """Start a server that ends with this process, without waiting for its imports."""
    program = [sys.executable, "-P", "-u", "-m", "devicebench.devices.fork_server"]
    return subprocess.Popen(
        [*program, str(address), str(os.getpid()), *modules],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        # A group of its own is out of reach of what kills ours, so the server can clear up after us.
        process_group=0,
    )


def _last_line(server: subprocess.Popen[str]) -> str:
    """Wait until a server is ready or has failed, and return the last line that it printed."""
    assert server.stdout
    output = server.stdout.read().strip()
    if not output:
        return "the server ended without a message"
    return output.split("\n")[-1]


@contextmanager
def serving(thread_counts: Iterable[int]) -> Iterator[Callable[..., int]]:
    """Yield `start([script, *arguments], threads)`, which runs a Python script as a process that dies with this one.

    `start` returns the exit status, or minus the signal, and passes further keywords such as `stdout` to
    `subprocess.call`. The study's servers are used where it has any, and the others last as long as this block.
    """
    counts = set(thread_counts)
    study_folder = os.environ.get(fork_client.SERVERS)
    served_by_study = set()
    if study_folder:
        served_by_study = {threads for threads in counts if Path(study_folder, str(threads)).exists()}
    with running(counts - served_by_study, os.environ) as own:

        def start(command: Sequence[object], threads: int, **options: Any) -> int:
            environment = with_threads(os.environ, threads)
            if threads not in served_by_study:
                environment[fork_client.SERVERS] = str(own.folder)
            return call_tied_to_us([*client_command(), *map(str, command)], env=environment, **options)

        yield start
