#!/usr/bin/env python3
"""Say whether a job is running, failed or a success.

The scheduler says whether it has ended, and the job's own record how. One that ends without a record was killed.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

from options import LOGS
from scheduler import scheduler

LATENCY_SECONDS = 60
"""How long a record may take to show on the shared file system."""
# The query, and the starts of lines that say that the job has ended, or that it waits for ever.
# Only their starts count, since the answer also lists the job's variables. No answer, as in an outage, means running.
QUERIES = {
    "pbs": (
        ["qstat", "-f"],
        r"qstat: .*(Unknown Job|has finished)| +job_state = [FC]",
        r" +comment = job held, too many failed attempts",
    ),
    "sge": (["qstat", "-j"], r"Following jobs do not exist", r"error reason"),
    "lsf": (["bjobs", "-noheader", "-o", "stat"], r"DONE|EXIT|Job <\d+> is not found", None),
}


def status(job):
    query, ended, stuck = QUERIES[scheduler()]
    done = subprocess.run([*query, job], capture_output=True, text=True, check=False)
    lines = done.stdout.splitlines() + done.stderr.splitlines()
    if any(re.match(ended, line) for line in lines):
        return outcome(job)
    for line in lines:
        if stuck and re.match(stuck, line):
            # Or it would run unwatched once someone releases it.
            subprocess.run([Path(__file__).with_name("cancel.py"), job], stdout=subprocess.DEVNULL, check=False)
            return failed(f"job {job} cannot start, and was cancelled: {' '.join(line.split())}")
    return "running"


def outcome(job):
    record, awaited = (LOGS / f"{job.partition('.')[0]}.{suffix}" for suffix in ("exit", "awaited"))
    code = record.read_text().strip() if record.exists() else ""
    if not code:
        if not awaited.exists():
            LOGS.mkdir(exist_ok=True)
            awaited.write_text(str(time.time()))
        if time.time() - float(awaited.read_text()) < LATENCY_SECONDS:
            return "running"
    for path in filter(Path.exists, (record, awaited)):  # Schedulers use numbers again.
        path.unlink()
    if not code:
        return failed(f"job {job} was killed or cancelled. If it passed a limit, raise its runtime or memory.")
    return "success" if code == "0" else failed(f"job {job} exited with {code}. Its output is in {LOGS}.")


def failed(reason):
    print(f"error: {reason}", file=sys.stderr)
    return "failed"


if __name__ == "__main__":
    print(status(sys.argv[1]))
