"""Which scheduler this cluster has."""

import os
import shutil
import sys

TELLTALES = {"lsf": "bsub", "sge": "qconf", "pbs": "qsub"}


def scheduler() -> str:
    found = (name for name, program in TELLTALES.items() if shutil.which(program))
    name = os.environ.get("DEVICEBENCH_SCHEDULER") or next(found, None)
    if name not in TELLTALES:
        sys.exit(
            "error: found neither qsub nor bsub. Load the scheduler, or set DEVICEBENCH_SCHEDULER to pbs, sge or lsf."
        )
    return name
