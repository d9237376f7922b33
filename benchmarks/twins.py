"""How often is one device, under two names, given a winner? Each experiment is an independent comparison."""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

from harness import run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=10)
    parser.add_argument("--budget", type=float, default=15, help="seconds of timings for each")
    arguments = parser.parse_args()
    count = arguments.studies
    experiments = [{"name": f"study-{n}", "model": "lenet5", "dataset": "sample", "epochs": 1} for n in range(count)]
    study = {"devices": [{"name": "one"}, {"name": "other"}], "modes": "baseline", "probe": False}
    with tempfile.TemporaryDirectory() as folder:
        run(Path(folder), study | {"experiments": experiments, "timing_budget": arguments.budget * count})
        summary = pd.read_csv(Path(folder, "results/report/summary.csv"))
    print(summary[summary.device == "other"][["experiment", "speedup", "speedup_low", "speedup_high"]].round(2))
    print(f"{summary.winner.sum()} of {count} named a winner.")
