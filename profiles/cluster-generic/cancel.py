#!/usr/bin/env python3
"""Cancel jobs, after Ctrl-C."""

import subprocess
import sys

from scheduler import scheduler

if __name__ == "__main__":
    sys.exit(subprocess.call(["bkill" if scheduler() == "lsf" else "qdel", *sys.argv[1:]]))
