"""The kinds of device as torch sees them: opening one, its memory, and its description. `kinds` has the rest."""

import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata

import psutil
import torch

from devicebench.config.settings import CONTEXT_MEGABYTES, Device
from devicebench.devices import diagnosis, hardware, memory
from devicebench.devices.card_names import refuse_other_card
from devicebench.devices.precision import fp32_precision, set_fp32_precision, use_full_fp32
from devicebench.errors import UserError, brief, is_out_of_memory
from devicebench.fast.allocator import return_memory
from devicebench.fast.stopwatch import clock

CONTEXT_BYTES = CONTEXT_MEGABYTES * 2**20
"""The GPU memory that is set aside for the CUDA context, which PyTorch's allocator does not count."""
NEGLIGIBLE_GROWTH = 0.02
"""The share by which the heap may grow and be left alone, since the next step would have to fault it in again."""


class Runtime:
    """The CPU, with its threads set; and what an accelerator has in common with it."""

    is_accelerator = False

    def __init__(self, spec: Device, rank: int) -> None:
        cores = hardware.usable_cores()
        threads = max(1, min(spec.threads or cores, cores // spec.processes))
        torch.set_num_threads(threads)
        self.kind = spec.kind
        self.limit_bytes = spec.memory_limit_bytes
        self.hardware = hardware.this_host(threads)
        self.device = torch.device("cpu")
        """The device on which this process computes."""
        self.driven = [self.device]
        """The devices that this process drives, which are several only under DataParallel."""
        self.gpu_uuids: list[str] = []
        """The UUIDs of the whole job's GPUs."""
        self.process_group_backend = "gloo"

    def clock(self) -> float:
        """Return the time, once this process's devices have finished."""
        return max(map(clock, self.driven))

    def half_precision(self) -> str | None:
        """Return the 16-bit type in which the device computes in hardware, if any."""
        if hardware.cpu_has_bf16():
            return "bf16"
        return None

    def free_memory_bytes(self) -> int:
        """Return the memory that this process can still take on the device, under its limit if it has one."""
        free = hardware.free_memory_bytes()
        if not self.limit_bytes:
            return free
        under_limit = self.limit_bytes - psutil.Process().memory_info().rss
        return min(free, max(0, under_limit))

    def leave_unused(self, share: float) -> None:
        """Keep the allocator out of this share of an accelerator's memory."""

    @contextmanager
    def leaving_nothing_cached(self) -> Iterator[None]:
        """Give back what the block adds to the allocator's cache, so that no later peak counts it."""
        process = psutil.Process()
        before = process.memory_info().rss
        yield
        if process.memory_info().rss > (1 + NEGLIGIBLE_GROWTH) * before:
            return_memory()

    def forget_peak_memory(self) -> None:
        """Start the peak of the device's memory anew."""
        memory.forget_peak()

    def peak_memory_bytes(self) -> int:
        """Return the most memory that this process has held on the device since the peak was started."""
        return memory.peak_bytes()

    def versions(self) -> dict[str, str]:
        """Return the versions of the software that decides a result or a time."""
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        for package in ("torchvision", "numpy", "pillow"):
            versions[package] = metadata.version(package)
        return versions


class CudaRuntime(Runtime):
    """The NVIDIA GPU of one rank, with its context created and its memory limit set."""

    is_accelerator = True

    def __init__(self, spec: Device, rank: int) -> None:
        super().__init__(spec, rank)
        # Number GPUs as nvidia-smi and schedulers do, not fastest first.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        first = spec.index or 0
        indices = list(range(first, first + spec.count))
        gpus = hardware.visible_gpus()
        _require_gpus(spec.name, indices, gpus)
        self.device = torch.device("cuda", indices[rank])
        _create_context(spec.name, self.device, gpus.driver)
        self.driven = [self.device]
        if spec.parallel == "dp":
            self.driven = [torch.device("cuda", index) for index in indices]
        self.gpu_uuids = [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in indices]
        self.hardware.gpus = [torch.cuda.get_device_name(index) for index in indices]
        refuse_other_card(spec, self.hardware.gpus)
        self.hardware.driver = gpus.driver
        self.hardware.unasked_gpus = torch.cuda.device_count() - 1 - indices[-1]
        if self.limit_bytes:
            self._cap(self.limit_bytes - CONTEXT_BYTES)
        # With gloo beside NCCL, host values are exchanged without waiting for the GPU.
        self.process_group_backend = "cpu:gloo,cuda:nccl"

    def half_precision(self) -> str | None:
        if torch.cuda.get_device_capability(self.device) >= (8, 0):
            return "bf16"
        return "fp16"

    def _cap(self, allowed_bytes: float) -> None:
        """Hold PyTorch's allocator to this much memory on each GPU that this process drives."""
        for device in self.driven:
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, allowed_bytes / total)), device)

    def free_memory_bytes(self) -> int:
        free = torch.cuda.mem_get_info(self.device)[0]
        if not self.limit_bytes:
            return free
        under_limit = self.limit_bytes - CONTEXT_BYTES - torch.cuda.memory_reserved(self.device)
        return min(free, max(0, under_limit))

    def leave_unused(self, share: float) -> None:
        self._cap((1 - share) * (self.free_memory_bytes() + torch.cuda.memory_reserved(self.device)))

    @contextmanager
    def leaving_nothing_cached(self) -> Iterator[None]:
        before = torch.cuda.memory_reserved(self.device)
        yield
        if torch.cuda.memory_reserved(self.device) > before:
            torch.cuda.empty_cache()

    def forget_peak_memory(self) -> None:
        """Start the peak anew, since cuDNN's autotuning tries workspaces of gigabytes that training does not need."""
        torch.cuda.reset_peak_memory_stats(self.device)

    def peak_memory_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self.device)

    def versions(self) -> dict[str, str]:
        return super().versions() | {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}


RUNTIMES = {"cpu": Runtime, "cuda": CudaRuntime}


def open_device(spec: Device, rank: int = 0) -> Runtime:
    """Make a device ready for this process, or raise UserError if it is absent or cannot be used."""
    return RUNTIMES[spec.kind](spec, rank)


def release_memory() -> None:
    """Give back what is no longer used, on every device. Steps hold cycles, and allocators keep what was freed."""
    gc.collect()
    return_memory()
    torch.cuda.empty_cache()


def _create_context(name: str, device: torch.device, driver: str | None) -> None:
    """Run a first kernel on the GPU, and raise UserError with the cause if that fails."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        obstacle = diagnosis.build_obstacle(torch.version.cuda, driver)
        if not obstacle:
            with suppress(RuntimeError):
                architectures = torch.cuda.get_arch_list()
                obstacle = diagnosis.kernel_obstacle(architectures, torch.cuda.get_device_capability(device))
        if not obstacle:
            obstacle = diagnosis.Obstacle(brief(error), "Check the card with nvidia-smi.")
        raise UserError(f"device '{name}' cannot be used: {obstacle.cause}. {obstacle.fix}") from None


def _require_gpus(name: str, indices: list[int], gpus: hardware.Gpus) -> None:
    """Raise UserError with the cause unless torch can see the GPUs with these indices."""
    count = 0
    if torch.version.cuda:  # A ROCm build would count AMD's cards.
        count = torch.cuda.device_count()
    if indices[-1] < count:
        return
    obstacle: diagnosis.Obstacle | None = gpus.why_none
    if gpus.models:
        obstacle = diagnosis.build_obstacle(torch.version.cuda, gpus.driver)
    if not obstacle:
        obstacle = diagnosis.Obstacle(f"only {count} can be seen", "Change the device's index or count.")
    wanted = ", ".join(f"cuda:{index}" for index in indices)
    raise UserError(f"device '{name}' needs {wanted}, but on {platform.node()} {obstacle.cause}. {obstacle.fix}")


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute in true fp32 in the block. By default a GPU's convolutions keep only 10 bits of mantissa."""
    before = fp32_precision()
    use_full_fp32()
    try:
        yield
    finally:
        set_fp32_precision(before)
