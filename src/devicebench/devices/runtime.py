"""Opening a device, reading its clock and describing it."""

import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from devicebench.config.settings import Device
from devicebench.devices import diagnosis, hardware
from devicebench.errors import UserError, brief
from devicebench.files import read_optional
from devicebench.records import Hardware

CPU = torch.device("cpu")


def clock(device: torch.device) -> float:
    """The time, once the device has finished all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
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


@dataclass(frozen=True)
class Opened:
    device: torch.device
    """Where this process computes."""
    gpu_indices: list[int]
    """All the GPUs of the job."""
    hardware: Hardware

    @property
    def gpu_uuids(self) -> list[str]:
        return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in self.gpu_indices]

    def forget_peak_memory(self) -> None:
        """cuDNN's autotuning tries workspaces of gigabytes, which training does not need."""
        if self.gpu_indices:
            torch.cuda.reset_peak_memory_stats(self.device)

    def peak_memory_bytes(self) -> int:
        """Of this process: on its GPU or, for a CPU, resident."""
        if self.gpu_indices:
            return torch.cuda.max_memory_reserved(self.device)
        for line in read_optional(Path("/proc/self/status")).splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def open_device(spec: Device, rank: int = 0) -> Opened:
    """Set the threads and create the context. A device that is absent is an error."""
    cores = hardware.usable_cores()
    threads = max(1, min(spec.threads or cores, cores // spec.processes))
    torch.set_num_threads(threads)
    found = Hardware(host=platform.node(), cpu=hardware.cpu_model(), threads=threads, cores=cores)
    if spec.kind == "cpu":
        return Opened(CPU, [], found)
    # Number GPUs as nvidia-smi and schedulers do, not fastest first.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    indices = list(range(spec.index or 0, (spec.index or 0) + spec.count))
    gpus = hardware.visible_gpus()
    _require_gpus(spec.name, indices, gpus)
    device = torch.device("cuda", indices[rank])
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise
        obstacle = diagnosis.of_build(torch.version.cuda, gpus.driver)
        with suppress(RuntimeError):
            obstacle = obstacle or diagnosis.of_kernels(
                torch.cuda.get_arch_list(), torch.cuda.get_device_capability(device)
            )
        cause, fix, _ = obstacle or diagnosis.Obstacle(brief(error), "Check the card with nvidia-smi.")
        raise UserError(f"device '{spec.name}' cannot be used: {cause}. {fix}") from None
    found.gpus = [torch.cuda.get_device_name(index) for index in indices]
    found.driver = gpus.driver
    return Opened(device, indices, found)


def _require_gpus(name: str, indices: list[int], gpus: hardware.Gpus) -> None:
    count = torch.cuda.device_count()
    if indices[-1] < count:
        return
    obstacle = diagnosis.of_build(torch.version.cuda, gpus.driver) if gpus.models else gpus.why_none
    cause, fix, _ = obstacle or diagnosis.Obstacle(f"only {count} can be seen", "Change the device's index or count.")
    wanted = ", ".join(f"cuda:{index}" for index in indices)
    raise UserError(f"device '{name}' needs {wanted}, but on {platform.node()} {cause}. {fix}")


def half_precision(device: torch.device) -> str | None:
    """The 16-bit type that this device computes in hardware, if any."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    return "bf16" if hardware.cpu_has_bf16() else None


def free_memory_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else hardware.free_memory_bytes()


@contextmanager
def without_tf32() -> Iterator[None]:
    """True fp32 on GPUs, whose convolutions keep only 10 bits of mantissa by default."""
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before


def versions(device: torch.device) -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    found |= {package: metadata.version(package) for package in ("torchvision", "numpy", "pillow")}
    if device.type == "cuda":
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return found
