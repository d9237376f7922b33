"""A process's resident memory: its peak, and holding it to a limit."""

import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from devicebench.config.settings import Device
from devicebench.devices import hardware
from devicebench.devices.kinds import KINDS
from devicebench.files import read_optional

LOOK_EVERY_CPU_SECONDS = 0.05
USABLE_SHARE = 0.7
"""Of the free memory. The rest is for the operator that crosses the limit."""


def peak_bytes() -> int:
    for line in read_optional(Path("/proc/self/status")).splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def forget_peak() -> None:
    """Only Linux can. Elsewhere the peak stays that of the whole process."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def resident_limit(device: Device) -> int | None:
    """An accelerator's limit is on its own memory, and its allocator keeps it."""
    return None if KINDS[device.kind].is_accelerator else device.memory_limit_bytes


def usable_bytes(device: Device) -> int:
    """The most that this process may hold from now on, under the device's limit and beside what else runs."""
    room = psutil.Process().memory_info().rss + int(USABLE_SHARE * hardware.free_memory_bytes())
    return min(room, resident_limit(device) or room)


def refuse_peak_above(limit: int | None) -> None:
    if limit and peak_bytes() > limit:
        raise MemoryError(f"the process needs more than {limit // 2**20:,} MiB")


@contextmanager
def limited(limit: int | None) -> Iterator[None]:
    """Raise MemoryError in the block once its peak passes the limit, as a GPU's allocator would.

    The kernel has no limit on resident memory that an ordinary user can set. So a timer looks between operators,
    and the one that crosses the limit still runs to its end.
    """
    if not limit:
        yield
        return

    def look(*_: object) -> None:
        refuse_peak_above(limit)
        signal.setitimer(signal.ITIMER_PROF, LOOK_EVERY_CPU_SECONDS)

    forget_peak()
    before = signal.signal(signal.SIGPROF, look)
    signal.siginterrupt(signal.SIGPROF, False)
    try:
        look()
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    refuse_peak_above(limit)
