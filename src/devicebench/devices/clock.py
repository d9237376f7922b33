"""Reading the time only once a device has finished."""

import statistics
import time
from collections.abc import Callable

import torch


def clock(device: torch.device) -> float:
    """The time, once the device has finished all that it was given."""
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def seconds_of(call: Callable[[], object], device: torch.device) -> float:
    started = clock(device)
    call()
    return clock(device) - started


def median_seconds(call: Callable[[], object], device: torch.device, budget: float) -> float:
    """Of warm calls: at least three, and more while they fit in the budget."""
    call()
    times = [seconds_of(call, device) for _ in range(3)]
    while sum(times) < budget and len(times) < 200:
        times.append(seconds_of(call, device))
    return statistics.median(times)
