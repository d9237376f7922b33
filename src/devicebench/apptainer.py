"""Finding Apptainer, and how it may run here."""

import os
import shutil
from pathlib import Path

from devicebench.errors import UserError
from devicebench.files import read_optional

CAP_SYS_RESOURCE = 24


def program() -> str:
    if found := shutil.which("apptainer") or shutil.which("singularity"):
        return found
    raise UserError("container mode needs Apptainer, which is not on the PATH. Install it, or drop --use-singularity.")


def is_confined_root() -> bool:
    """Root without its usual capabilities, as inside another container, needs Apptainer's unprivileged modes."""
    for line in read_optional(Path("/proc/self/status")).splitlines():
        if line.startswith("CapEff:"):
            return os.geteuid() == 0 and not int(line.split()[1], 16) >> CAP_SYS_RESOURCE & 1
    return False
