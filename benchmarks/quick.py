"""Run the quick study several times: how long it takes, and how well it knows `tuned`'s speed-ups."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from devicebench.records import Results
from devicebench.study.code import PIPELINE


def run(clone: Path, folder: str) -> float:
    """With a cache of its own, as a new user has."""
    command = [sys.executable, "-m", "snakemake", "-s", clone / "Snakefile", "--cores", "4"]
    started = time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"DEVICEBENCH_CACHE": f"{folder}/cache"}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def describe(report: Path, seconds: float) -> str:
    cells = Results.read(report / "results.json").cells
    training = sum(epoch.seconds for cell in cells for each in cell.runs for epoch in each.epochs)
    timing = sum(each.wall_seconds for cell in cells for each in cell.timings)
    tuned = pd.read_csv(report / "summary.csv").query("mode == 'tuned'")
    return (
        f"{seconds:.0f} s: {training:.0f} training, {timing:.0f} timing, {seconds - training - timing:.0f} other. "
        f"tuned's lowest bound {tuned.speedup_low.min():.2f}, "
        f"margins {', '.join(f'{margin:.0%}' for margin in tuned.speedup_high / tuned.speedup - 1)}"
    )


@contextlib.contextmanager
def busy_neighbour():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=10)
    parser.add_argument("--busy", action="store_true", help="beside a process that keeps one core busy")
    parser.add_argument("--against", type=Path, help="another clone, whose quick study runs after the first of ours")
    options = parser.parse_args()
    with busy_neighbour() if options.busy else contextlib.nullcontext():
        for number in range(options.studies):
            for clone in [PIPELINE, options.against] if options.against and not number else [PIPELINE]:
                with tempfile.TemporaryDirectory() as folder:
                    seconds = run(clone.resolve(), folder)
                    print(f"{clone.name}: {describe(Path(folder, 'results/report'), seconds)}", flush=True)
