#!/usr/bin/env python3
"""Submit a job, and print its id."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from options import LOGS, SGE_GPU, Refusal, submit_command
from scheduler import scheduler

JOB_NUMBERS = {"pbs": "${PBS_JOBID%%.*}", "sge": "$JOB_ID", "lsf": "$LSB_JOBID"}
# The job records its own exit status for status.py, since a site need keep no history or accounting.
# The PATH is set again because a login shell on the node replaces it, and Apptainer may be on it.
SCRIPT = """#!/bin/sh
export PATH={path}:"$PATH"
granted=$SGE_HGR_{gpu}
(
{prologue}
{script}
)
status=$?
echo $status >{logs}/"{number}.exit"
exit $status
"""


def submit(script):
    job = json.loads(re.search(r"# properties = (.*)", script)[1])["resources"]
    command = submit_command(job)
    LOGS.mkdir(exist_ok=True)
    whole = SCRIPT.format(
        path=shlex.quote(os.environ["PATH"]),
        gpu=SGE_GPU,
        prologue=Path(__file__).with_name("job.sh").read_text(),
        script=script,
        logs=shlex.quote(str(LOGS.absolute())),
        number=JOB_NUMBERS[scheduler()],
    )
    # Jobs inherit our variables, but this host's GPUs are not theirs.
    env = {key: value for key, value in os.environ.items() if not re.search("CUDA_VISIBLE_DEVICES$|^SGE_HGR_", key)}
    done = subprocess.run(command, input=whole, env=env, stdout=subprocess.PIPE, text=True, check=False)
    # A site's hooks may print lines of their own.
    found = re.search(r"^Job <(\d+)>|^(\d+(?:\.\S+)?) *$", done.stdout, re.MULTILINE)
    if done.returncode or not found:
        raise Refusal(f"`{' '.join(command)}` gave no job id. {done.stdout.strip()}")
    return found[1] or found[2]


if __name__ == "__main__":
    try:
        print(submit(Path(sys.argv[-1]).read_text()))
    except Refusal as refusal:
        sys.exit(f"error: {refusal}")
