"""The kinds of device, as far as they can be known without torch. `runtime` has the rest."""

from typing import Any

from devicebench.config.settings import Device
from devicebench.devices.hardware import Gpus


class Kind:
    """The CPU, and what an accelerator has in common with it."""

    is_accelerator = False
    most_default_threads = 2**16
    unused_requests: frozenset[str] = frozenset({"gpu_model"})
    """Keys under `cluster` that mean nothing for this kind."""

    def identity(self, device: Device, gpus: Gpus) -> dict[str, Any]:
        """Which of this machine's accelerators the device is."""
        return {}

    def request(self, device: Device) -> dict[str, Any]:
        """Snakemake's resources for its accelerators."""
        return {}

    def container_settings(self) -> dict[str, str]:
        """Apptainer's variables, without their prefix."""
        return {}


class Cuda(Kind):
    is_accelerator = True
    most_default_threads = 4
    unused_requests = frozenset()

    def identity(self, device: Device, gpus: Gpus) -> dict[str, Any]:
        first = device.index or 0
        return {"gpus": gpus.models[first : first + device.count], "driver": gpus.driver}

    def request(self, device: Device) -> dict[str, Any]:
        # One task drives all the GPUs; 0 keeps the Slurm plugin from asking for a task per GPU.
        return {"gpu": (device.index or 0) + device.count, "gpu_model": device.cluster.gpu_model, "tasks_per_gpu": 0}

    def container_settings(self) -> dict[str, str]:
        return {"NV": "1"}


KINDS = {"cpu": Kind(), "cuda": Cuda()}
