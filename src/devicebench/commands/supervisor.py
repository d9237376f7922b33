"""The process that stands between us and a command. It outlives us just long enough to leave nothing behind.

It is run with a folder that holds its orders. It starts the command under the best protection that the system offers,
answers its held calls, and ends with its status. When it gets SIGTERM or its parent dies, it kills all that the
command has started.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from devicebench.commands.gatekeeper import Gatekeeper
from devicebench.commands.hook.devicebench_hook import log
from devicebench.commands.orders import Orders
from devicebench.commands.protection import CannotProtect, Protection, protection_for, shared_memory_of
from devicebench.devices.processes import (
    PR_SET_PDEATHSIG,
    adopt_orphans,
    die_with_parent,
    end_descendants,
    kill_descendants,
    set_process_option,
    shell_status,
)
from devicebench.sandbox.looks import LookLog
from devicebench.sandbox.seccomp import UNHELD_READ, Listener

POLL_SECONDS = 0.05
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def supervise(folder: Path) -> int:
    """Run the command that the folder's orders name, clean up after it, and return its exit status."""
    orders = Orders.taken_from(folder)
    signals: list[int] = []
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda received, _: signals.append(received))
    adopt_orphans()
    child = None
    try:
        protection = protection_for(orders, folder)
        child, listener = _start(orders, protection)
        with Path(str(log.SCRATCH), log.LOOKS).open("w") as looks:
            wait: Callable[[float], None] = time.sleep
            if listener:
                wait = Gatekeeper(listener, LookLog(looks), protection.redirector).serve
            while not signals and os.getppid() == orders.parent:
                ended, status = os.waitpid(-1, os.WNOHANG)
                if ended == child:
                    return shell_status(status)
                wait(POLL_SECONDS)
        return 1
    except CannotProtect as error:
        log.event("not protected", reason=str(error))
        return 1
    finally:
        _kill_descendants(child)
        if os.getppid() != orders.parent:
            remove_folders(folder)


def remove_folders(folder: Path) -> None:
    """Remove a command's folders, even where an overlay or the script has taken away our rights to parts of them."""
    for top in (folder, shared_memory_of(folder)):
        for parent, names, _ in os.walk(top):
            for name in names:
                if not Path(parent, name).is_symlink():
                    with suppress(OSError):
                        Path(parent, name).chmod(0o700)
        shutil.rmtree(top, ignore_errors=True)


def _start(orders: Orders, protection: Protection) -> tuple[int, Listener | None]:
    """Fork the process that runs the command. Return its id, and the listener for its calls if any are held."""
    ours, theirs = socket.socketpair()
    child = os.fork()
    if child:
        theirs.close()
        return child, Listener.received(ours)
    try:
        ours.close()
        os._exit(_run_command(orders, protection, theirs))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _run_command(orders: Orders, protection: Protection, channel: socket.socket) -> int:
    """Enter the protection, run the command and return its status. If the supervisor is killed, end the command."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, _end_as_an_orphan)
    set_process_option(PR_SET_PDEATHSIG, signal.SIGTERM)
    adopt_orphans()
    try:
        protection.enter(channel)
    except CannotProtect as error:
        log.event("not protected", reason=str(error))
        return 1
    try:
        tie = partial(die_with_parent, os.getpid())
        command = subprocess.Popen(orders.argv, env=orders.environment, preexec_fn=tie)
    except OSError as error:
        log.event("not started", reason=error.strerror)
        return 1
    while True:
        ended, status = os.wait()
        if ended == command.pid:
            return shell_status(status)


def _end_as_an_orphan(*_: object) -> None:
    """Kill this process's children until there are none. With the supervisor gone, only an unheld read still works."""
    with suppress(OSError):
        while True:
            listing = os.open(f"/proc/self/task/{os.getpid()}/children", UNHELD_READ)
            for child in os.read(listing, 2**16).split():
                os.kill(int(child), signal.SIGKILL)
            os.close(listing)
            os.wait()
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _kill_descendants(group: int | None) -> None:
    if group and sys.platform != "linux":  # Without a subreaper, only their process group leads to the orphans.
        kill_descendants()
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    end_descendants()


if __name__ == "__main__":
    sys.exit(supervise(Path(sys.argv[1])))
