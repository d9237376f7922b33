"""A server that imports modules once, and forks for each client.

It starts as `python -m devicebench.devices.fork_server SOCKET OWNER MODULE...`.
The server forks a supervisor, and that forks the job. Each of the three ends with its parent.
"""

import gc
import importlib
import marshal
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from devicebench.devices import fork_pages
from devicebench.devices.fork_client import STARTED
from devicebench.devices.fork_job import QuickExit, adopt
from devicebench.devices.fork_servers import READY
from devicebench.devices.processes import (
    adopt_orphans,
    die_with_parent,
    end_descendants,
    freeze_imports,
    kill_descendants,
)

GPU_FILES = ("/dev/nvidia", "/dev/dxg", "/dev/kfd")
"""The files that a process holds open once it has initialised NVIDIA's driver, that under WSL, or AMD's."""
REPORT_NO_MEMORY = ("prepare.py", "forecast.py", "time_cell.py", "evaluate.py")
"""The jobs that need not be given the server's pages. What they time, they warm up first."""


def main(address: Path, owner: int, modules: list[str]) -> None:
    """Serve at this socket for as long as the process `owner` lives. Only the forked jobs return from here."""

    def leave(*_: object) -> NoReturn:
        with suppress(OSError):
            address.unlink(missing_ok=True)
            address.parent.rmdir()
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    die_with_parent(owner, signal.SIGTERM)
    quick_exit = QuickExit()
    set_by_imports = preload(modules)
    held = gpu_files()
    if held:
        sys.exit(f"importing opened {held[0]}, and a fork cannot use a GPU driver that its parent initialised")
    resident = fork_pages.resident_file_pages()
    connection = next_client(address)

    # From here on, this is one job's supervisor.
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as stream:
        request = marshal.load(stream)
    supervise(connection, descriptors)

    # And from here on, the job.
    adopt(request, descriptors, set_by_imports)
    connection.sendall(STARTED)
    connection.close()
    if Path(sys.argv[0]).name not in REPORT_NO_MEMORY:
        fork_pages.touch(resident)
    quick_exit.run_script()


def preload(modules: list[str]) -> dict[str, str]:
    """Import the modules, and return the environment variables that importing has set."""
    before = dict(os.environ)
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    freeze_imports()
    gc.enable()
    return dict(os.environ.items() - before.items())


def gpu_files() -> list[str]:
    """Return the GPU drivers' files that this process holds open."""
    targets = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    return [target for target in targets if target.startswith(GPU_FILES)]


def next_client(address: Path) -> socket.socket:
    """Fork for each client, and return its connection in the new process. In the server itself this never returns."""
    server = os.getpid()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        print(f"\n{READY}")
        for output in (1, 2):  # The owner reads until these are closed.
            os.dup2(0, output)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            connection, _ = listener.accept()
            # The server's handler would remove the socket, so a supervisor must never run it.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            is_supervisor = os.fork() == 0
            if is_supervisor:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            if is_supervisor:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                die_with_parent(server, signal.SIGTERM)
                return connection
            connection.close()


def supervise(connection: socket.socket, descriptors: list[int]) -> None:
    """Fork the job, and return in that process only.

    This process stays to send the client the job's exit status. When the job, its client or the server ends,
    it kills all that the job has started.
    """
    adopt_orphans()
    supervisor = os.getpid()
    job = os.fork()
    if job == 0:
        die_with_parent(supervisor)
        return

    def kill_when_client_ends() -> None:
        with suppress(OSError):
            connection.recv(1)
        kill_descendants()

    for descriptor in descriptors:
        os.close(descriptor)
    signal.signal(signal.SIGTERM, lambda *_: kill_descendants())
    threading.Thread(target=kill_when_client_ends, daemon=True).start()
    _, wait_status = os.waitpid(job, 0)
    status = os.waitstatus_to_exitcode(wait_status)
    end_descendants()
    with suppress(OSError):
        connection.sendall(str(status).encode())
        connection.shutdown(socket.SHUT_WR)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
