#!/usr/bin/env python3
"""Say whether a job is still queued or running, so that one that the scheduler killed is not awaited for ever.

A job that has left the queue counts as a success here: Snakemake then fails it if its files are missing.
"""

import re
import subprocess
import sys

from scheduler import scheduler

QUERIES = {
    "pbs": (["qstat", "-f"], r"Unknown Job|has finished|job_state = [FC]", r"(?!)"),
    "sge": (["qstat", "-j"], r"do not exist", r"error reason"),
    "lsf": (["bjobs", "-noheader", "-o", "stat"], r"DONE|not found", r"EXIT"),
}

if __name__ == "__main__":
    query, ended, failed = QUERIES[scheduler()]
    done = subprocess.run([*query, sys.argv[1]], capture_output=True, text=True, check=False)
    answer = done.stdout + done.stderr
    print("failed" if re.search(failed, answer) else "success" if re.search(ended, answer) else "running")
