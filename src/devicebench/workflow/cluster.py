"""What each job asks of the machine or of a scheduler."""

import math
from typing import Any

from devicebench.config.settings import Cluster, Device
from devicebench.devices.kinds import KINDS
from devicebench.study.model import Study

MACHINE = 100
"""On one machine a timed job takes all of this resource and any other job 1, so a timed job runs alone."""
DEFAULT_MEMORY_MB = 4096
DEFAULT_RUNTIME_MINUTES = 240
REQUESTS = (
    *("cpus_per_task", "mem_mb", "runtime", "gpu", "gpu_model", "nodes", "tasks_per_gpu", "constraint"),
    *("slurm_partition", "slurm_account", "slurm_extra", "nodelist", "exclusive"),
)


def request(study: Study, device: Device | None) -> dict[str, Any]:
    """Snakemake's resources for a job on this device or, with None, for light work on any CPU."""
    if not study.on_cluster:
        return {}
    asked = device.cluster if device else Cluster(**study.config["cluster"])
    processes = device.processes if device else 1
    found: dict[str, Any] = {
        "cpus_per_task": (asked.cores or (device.threads or 1) * processes) if device else 1,
        "mem_mb": int(asked.memory.removesuffix("M")) if asked.memory else DEFAULT_MEMORY_MB * processes,
        "runtime": math.ceil(int(asked.runtime.removesuffix("s")) / 60) if asked.runtime else DEFAULT_RUNTIME_MINUTES,
        "nodes": 1,
        "slurm_partition": asked.partition,
        "slurm_account": asked.account,
    }
    if device is None:
        return found
    found |= KINDS[device.kind].request(device)
    extra = []
    if asked.exclusive:
        extra.append("--exclusive")
    if asked.nodelist:
        extra.append(f"--nodelist='{asked.nodelist}'")
    return found | {
        "constraint": asked.constraint,
        "nodelist": asked.nodelist,
        "exclusive": 1 if asked.exclusive else None,
        "slurm_extra": " ".join(extra) or None,
    }
