#!/usr/bin/env python3
"""Turn a job's resources into qsub's or bsub's options, submit it, and print its id.

Edit the function for your scheduler where your site differs, as in the name of Grid Engine's parallel environment.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

from scheduler import scheduler


def given(job, options):
    """The options whose resource the job has."""
    return [word.format(**job) for key, words in options.items() if job.get(key) for word in words]


def pbs(job, script):
    parts = {"gpu": [":ngpus={gpu}"], "gpu_model": [":gpu_model={gpu_model}"], "nodelist": [":host={nodelist}"]}
    select = "select=1:ncpus={cpus_per_task}:mem={mem_mb}mb".format(**job) + "".join(given(job, parts))
    command = ["qsub", "-V", "-j", "oe", "-o", job["logs"], "-l", select, "-l", "walltime={clock}:00".format(**job)]
    options = {"slurm_partition": ["-q", "{slurm_partition}"], "slurm_account": ["-A", "{slurm_account}"]}
    return [*command, *given(job, {**options, "exclusive": ["-l", "place=excl"]}), script]


def sge(job, script):
    per_core = -(-job["mem_mb"] // job["cpus_per_task"])
    command = ["qsub", "-terse", "-V", "-cwd", "-S", "/bin/sh", "-j", "y", "-o", job["logs"]]
    command += ["-pe", "smp", str(job["cpus_per_task"]), "-l", f"h_rt={job['clock']}:00,mem_free={per_core}M"]
    options = {
        "slurm_partition": ["-q", "{slurm_partition}"],
        "slurm_account": ["-P", "{slurm_account}"],
        "gpu": ["-l", "gpu={gpu}"],
        "gpu_model": ["-l", "gpu_model={gpu_model}"],
        "nodelist": ["-l", "hostname=" + job.get("nodelist", "").replace(",", "|")],
        "exclusive": ["-l", "exclusive=true"],
    }
    return [*command, *given(job, options), script]


def lsf(job, script):
    command = ["bsub", "-o", job["logs"] + "/%J.log", "-n", str(job["cpus_per_task"]), "-W", job["clock"]]
    options = {
        "mem_mb": ["-R", "span[hosts=1] rusage[mem={mem_mb}MB/host]"],
        "slurm_partition": ["-q", "{slurm_partition}"],
        "slurm_account": ["-P", "{slurm_account}"],
        "gpu": ["-gpu", "num={gpu}:j_exclusive=yes" + ":gmodel={gpu_model}" * ("gpu_model" in job)],
        "nodelist": ["-m", job.get("nodelist", "").replace(",", " ")],
        "exclusive": ["-x"],
    }
    return [*command, *given(job, options), script]


if __name__ == "__main__":
    script = sys.argv[-1]
    job = json.loads(re.search(r"# properties = (.*)", Path(script).read_text())[1])["resources"]
    logs = Path(".snakemake/cluster_logs").absolute()
    logs.mkdir(exist_ok=True)
    job.update(logs=str(logs), clock="{}:{:02d}".format(*divmod(job["runtime"], 60)))
    answer = subprocess.check_output({"pbs": pbs, "sge": sge, "lsf": lsf}[scheduler()](job, script), text=True)
    lsf_id = re.search(r"Job <(\d+)>", answer)
    print(lsf_id[1] if lsf_id else answer.strip())
