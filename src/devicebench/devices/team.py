"""The processes of one run: one, or several under torchrun."""

import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import psutil
import torch
from torch import distributed, nn

from devicebench.config.settings import Device
from devicebench.devices.runtime import Opened
from devicebench.errors import UserError
from devicebench.processes import die_with_parent

RANK_MARK = "DEVICEBENCH_IS_RANK"
# Other ranks wait while the first tests and saves. A dead rank is noticed by torchrun, not by this.
PATIENCE = timedelta(hours=12)


def own_rank() -> int | None:
    """None unless `launch` started this process, whatever variables a cluster has set."""
    return int(os.environ["RANK"]) if RANK_MARK in os.environ else None


def launch(device: Device) -> None:
    """Run this same command once per rank, on a free port. torchrun stops them all when one dies."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import get_args_parser, run

    os.environ |= {RANK_MARK: str(os.getpid()), "OMP_NUM_THREADS": str(device.threads)}
    if sys.platform == "linux":  # One node: host names need not resolve, and nothing leaves the machine.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--nnodes=1"]
    try:
        run(get_args_parser().parse_args([*flags, f"--nproc-per-node={device.count}", *sys.argv]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else "failed"
        raise UserError(f"rank {rank} {how}, so all ranks were stopped. Run again to resume.") from None
    except SignalException:
        raise KeyboardInterrupt from None


def die_with_launcher() -> None:
    """torchrun gives each rank a session of its own, in which it would outlive a killed job."""
    die_with_parent(int(os.environ[RANK_MARK]))


@dataclass(frozen=True)
class Team:
    opened: Opened
    parallel: str | None = None
    rank: int = 0
    ranks: int = 1

    @classmethod
    def join(cls, device: Device, opened: Opened) -> Self:
        if device.parallel != "ddp":
            return cls(opened, device.parallel)
        distributed.init_process_group(opened.process_group_backend, timeout=PATIENCE)
        return cls(opened, "ddp", distributed.get_rank(), distributed.get_world_size())

    def leave(self) -> None:
        if self.parallel == "ddp":
            self.barrier()
            distributed.destroy_process_group()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def family(self) -> psutil.Process:
        return psutil.Process(os.getppid() if self.parallel == "ddp" else os.getpid())

    def wrap(self, module: nn.Module, has_unused_parameters: bool) -> nn.Module:
        if self.parallel == "dp":
            return nn.DataParallel(module, self.opened.driven)
        # With no device_ids it leaves the batch as it is, which is on the device already.
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=has_unused_parameters)

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """Over the ranks, of a tensor on the CPU."""
        if self.parallel == "ddp":
            distributed.all_reduce(values)
        return values / self.ranks

    def broadcast(self, value: int) -> int:
        """The first rank's value."""
        if self.parallel != "ddp":
            return value
        shared = torch.tensor([int(value)])
        distributed.broadcast(shared, src=0)
        return int(shared)

    def barrier(self) -> None:
        self.mean(torch.zeros(1))

    def clock(self) -> float:
        """The time, once every device of the run has finished."""
        if self.parallel == "ddp":
            self.opened.clock()
            self.barrier()
        return self.opened.clock()
