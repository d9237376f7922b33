"""Running small studies from a benchmark, through Snakemake or stage by stage."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from devicebench.config.settings import Settings
from devicebench.study.code import PIPELINE
from devicebench.study.devices import Host
from devicebench.study.model import Study
from devicebench.study.resolve import resolve

CORES = os.cpu_count() or 1


def snakemake(folder: Path, study: dict, *arguments: str) -> subprocess.Popen:
    """Start it in a process group of its own, with its output in the folder's log."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "study.yaml").write_text(json.dumps(study))
    command = [sys.executable, "-m", "snakemake", "-s", str(PIPELINE / "Snakefile"), "--configfile", "study.yaml"]
    with (folder / "log").open("w") as log:
        return subprocess.Popen(
            [*command, "--cores", str(CORES), *arguments], cwd=folder, stdout=log, stderr=log, start_new_session=True
        )


def run(folder: Path, study: dict, *arguments: str) -> None:
    if snakemake(folder, study, *arguments).wait():
        sys.exit((folder / "log").read_text()[-4000:])


def freeze(settings: dict) -> Study:
    study = resolve(Settings.model_validate(settings), Host.here(CORES, on_cluster=False, in_container=False))
    study.write(study.layout.frozen(study.key))
    return study


def forked_stage(start: Callable[..., int], threads: int, study: Study, name: str, *arguments: str) -> None:
    """`start` comes from `launcher.serving`. For a thread count that it does not serve, the job starts afresh."""
    script = PIPELINE / "scripts" / f"{name}.py"
    if start([script, study.layout.frozen(study.key), *arguments], threads, stdout=subprocess.DEVNULL):
        sys.exit(f"{name} {' '.join(arguments)} failed")


def stage(study: Study, name: str, *arguments: str) -> None:
    script = PIPELINE / "scripts" / f"{name}.py"
    subprocess.run([sys.executable, "-P", script, study.layout.frozen(study.key), *arguments], check=True, stdout=2)
