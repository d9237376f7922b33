"""How a rank that fails tells its launcher why, so that a job names the cause once, and not its consequences."""

import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from devicebench.errors import UserError, brief, is_out_of_memory
from devicebench.files import write_whole

REPORTS = "DEVICEBENCH_RANK_REPORTS"
"""The variable that names the folder in which a node's ranks leave their reports. Only ranks have it."""
GRACE_SECONDS = 60.0
"""For the launcher of a rank that died to say so, and to have the others stopped."""
NETWORK_ADVICE = (
    "If a node went down, run again to resume. Otherwise name the network that joins the nodes in "
    "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME; NCCL_DEBUG=INFO makes NCCL say more."
)


def is_rank() -> bool:
    return REPORTS in os.environ


def _failed_exchange(error: BaseException | None) -> BaseException | None:
    """The failed exchange between ranks that lies behind an error, if any. Gloo raises a plain RuntimeError."""
    while error:
        is_from_torch = any(kind.__name__ == "DistError" for kind in type(error).__mro__)
        if is_from_torch or (isinstance(error, RuntimeError) and "gloo/transport" in str(error)):
            return error
        error = error.__context__
    return None


def report(error: Exception, explain: Callable[[Exception], str]) -> None:
    """A rank that has lost a peer waits to be stopped. Only if nobody stops it was the connection itself at fault."""
    if is_out_of_memory(error):
        kind, text = "memory", str(error)
    elif lost := _failed_exchange(error):
        time.sleep(GRACE_SECONDS)
        traceback.print_exception(lost)  # NCCL gives its reason in the last lines.
        kind, text = "error", f"the ranks could not reach each other ({brief(lost)}). {NETWORK_ADVICE}"
    else:
        kind, text = "error", explain(error)
    write_whole(Path(os.environ[REPORTS], f"{time.monotonic_ns():020d}.{kind}"), text)


def reported(folder: Path) -> Exception | None:
    """What the launcher should raise: a lack of memory if any rank met one, or else the earliest error."""
    for kind, error_type in [("memory", MemoryError), ("error", UserError)]:
        if reports := sorted(folder.glob(f"*.{kind}")):
            return error_type(reports[0].read_text(encoding="utf-8"))
    return None
