"""Time each way into devicebench, on a small input and one ten times as large, beside the least that it could take.

That least is the start of the libraries that the answer needs, plus all training that was timed. Clones take turns at
each door, each with its own code, its own quick study and a cache of its own.
"""

import argparse
import json
import math
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil
from tabulate import tabulate

from devicebench.config.load import read_yaml
from devicebench.records import Results
from devicebench.study.code import PIPELINE

SIZES = {"small": 1, "large": 10}
SCRIPT = Path(__file__).resolve().with_name("runs") / "sized.py"
ENTRY = "import sys; from devicebench.cli import main; sys.exit(main())"
LOOK_SECONDS = 0.5
TORCH = [sys.executable, "-c", "import torch, torchvision"]
PLOTS = [sys.executable, "-c", "import seaborn"]
SNAKEMAKE = [sys.executable, "-m", "snakemake", "--cores", "1", "--snakefile", "empty.smk"]


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float
    """Of the largest process that was seen, with a look every half second."""


class Door(NamedTuple):
    words: list
    least: list
    """A command that does only what the answer cannot do without."""
    report: Path | None = None
    """The report whose timed training belongs to the least as well."""


def cost_of(command: list, folder: Path, environment: dict) -> Cost:
    log, peak, started = folder / "log", 0, time.perf_counter()
    with log.open("w") as output:
        process = psutil.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=output, stderr=output)
    while process.returncode is None:
        try:
            process.wait(LOOK_SECONDS)
        except psutil.TimeoutExpired:
            with suppress(psutil.Error):
                peak = max(peak, *(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
    if process.returncode:
        sys.exit(log.read_text()[-4000:])
    return Cost(time.perf_counter() - started, peak / 1e6)


@dataclass
class Visitor:
    """One clone at one size. Each method is a door. From `study` on, they use its results, and so keep their order."""

    clone: Path
    folder: Path
    factor: int

    def script(self) -> Door:
        script = [sys.executable, SCRIPT, 4000 * self.factor]
        return Door(["time", "--results", "timed", "--", *script, 20], [*script, 0], self.folder / "timed/report")

    def forecast(self) -> Door:
        text = str(PIPELINE / "docs" / "columns.md")
        task = {"task": str(PIPELINE / "examples" / "gpt.py"), "steps": 5000, "batch_size": 64}
        task["args"] = {"path": text, "layers": 4 * self.factor, "width": 256}
        return Door(self._running({"results": "forecast", "devices": [], "experiments": [task]}), TORCH)

    def study(self) -> Door:
        return Door(self._running(self._quick_study()), TORCH, self.folder / "results/report")

    def idle_rerun(self) -> Door:
        return Door(self._running(self._quick_study()), SNAKEMAKE)

    def dry_run(self) -> Door:
        return Door([*self._running(self._quick_study()), "-n"], SNAKEMAKE)

    def changed_price(self) -> Door:
        return Door(self._running(self._quick_study() | {"forecast": [{"card": "t4", "price_per_hour": 0.3}]}), PLOTS)

    def report(self) -> Door:
        (self.folder / "results/report/report.html").unlink()
        return self.changed_price()

    def compare(self) -> Door:
        shutil.copytree(self.folder / "results/report", self.folder / "copy/report")
        return Door(["compare", "results", "copy"], PLOTS)

    def doctor(self) -> Door:
        return Door(["doctor"], TORCH)

    def _quick_study(self) -> dict:
        study = read_yaml(self.clone / "config" / "config.yaml")
        return study | {"repeats": study["repeats"] * self.factor}

    def _running(self, study: dict) -> list:
        (self.folder / "study.yaml").write_text(json.dumps(study))
        return ["run", "--cores", 4, "--configfile", "study.yaml"]

    def visit(self, name: str) -> dict:
        door = getattr(self, name)()
        environment = os.environ | {"PYTHONPATH": str(self.clone / "src"), "DEVICEBENCH_CACHE": f"{self.folder}/cache"}
        (self.folder / "empty.smk").touch()
        least = cost_of(door.least, self.folder, environment).seconds
        cost = cost_of([sys.executable, "-P", "-c", ENTRY, *door.words], self.folder, environment)
        figures = {"s": cost.seconds, "MB": cost.peak_megabytes}
        if door.report:
            least += timed_seconds(door.report)
        if name == "study":
            summary = pd.read_csv(door.report / "summary.csv")
            figures["margin %"] = 100 * (summary.speedup_high / summary.speedup - 1).median()
        return figures | {"x least": cost.seconds / least}


DOORS = ["script", "forecast", "study", "idle_rerun", "dry_run", "changed_price", "report", "compare", "doctor"]


def timed_seconds(report: Path) -> float:
    cells = Results.read(report / "results.json").cells
    runs = sum(sample.seconds for cell in cells for run in cell.runs for sample in run.samples)
    return runs + sum(timing.seconds for cell in cells for timing in cell.timings)


def one_round(clones: list[Path], size: str, doors: list[str]) -> list[dict]:
    rows = []
    with tempfile.TemporaryDirectory() as root:
        visitors = [Visitor(clone.resolve(), Path(tempfile.mkdtemp(dir=root)), SIZES[size]) for clone in clones]
        for door in doors:
            for visitor in visitors:
                rows.append({"door": door, "size": size, "clone": visitor.clone.name} | visitor.visit(door))
                print(rows[-1], file=sys.stderr, flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", type=Path, default=[], help="other clones")
    parser.add_argument("--doors", nargs="+", choices=DOORS, default=DOORS, help="those after `study` need it")
    parser.add_argument("--small-rounds", type=int, default=3)
    parser.add_argument("--large-rounds", type=int, default=1)
    options = parser.parse_args()
    clones, rows = [*options.against, PIPELINE], []
    for size in ["small"] * options.small_rounds + ["large"] * options.large_rounds:
        rows += one_round(clones, size, options.doors)
        clones.reverse()
    medians = pd.DataFrame(rows).groupby(["door", "size", "clone"], sort=False).median().loc[options.doors]
    print(tabulate(medians.reset_index().replace({math.nan: None}), "keys", showindex=False, floatfmt=".2f"))


if __name__ == "__main__":
    main()
