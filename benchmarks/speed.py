"""Our three modes beside a plain script, its usual upgrades and an expert's loop.

Each runs in its own process, and they take turns, so that drift touches all alike. A ratio is the median,
with the quartiles, of the ratios within a round.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import numpy as np
from tabulate import tabulate

from devicebench.config.experiment import MODES
from devicebench.config.load import read_yaml
from devicebench.config.spellings import folded
from devicebench.devices.hardware import visible_gpus
from devicebench.records import ModelCheck, Plan, Probe
from devicebench.study.code import PACKAGE, PIPELINE
from harness import freeze, stage

RESNET9 = {"model": "resnet9", "dataset": "cifar10", "epochs": 10, "optimizer": {"name": "sgd", "lr": 0.01}}
TUTORIALS = read_yaml(PIPELINE / "config" / "tutorials.yaml")["experiments"]
RECIPES = {each["model"]: each | {"name": each["model"]} for each in [*TUTORIALS, RESNET9 | {"batch_size": 64}]}
RECIPES["resnet18"] = RECIPES["resnet9"] | {"name": "resnet18", "model": "torchvision:resnet18"}
for example in ("gpt", "table"):
    RECIPES[example] = read_yaml(PIPELINE / "examples" / f"{example}.yaml")["experiments"][0] | {"name": example}
WAYS = ["plain", "plain + workers", "plain + compile", "expert", *MODES]


def datasets(folder: str, names: set[str]) -> dict:
    if folder == "sample":
        sample = str(PACKAGE / "data" / "sample")
        return {"mnist": {"path": sample}, "cifar10": {"path": sample, "size": 32, "channels": 3}}
    found = {}
    for name in names:
        matches = [path for path in sorted(Path(folder).glob("*")) if re.match(rf"{name}(?!0)", folded(path.name))]
        if not matches:
            sys.exit(
                f"error: {folder} has nothing named {name}*. Use DATA=FOLDER, or DATA=sample for the bundled data."
            )
        found[name] = {"path": str(matches[0])}
    return found


def file_of(task: dict, folder: str) -> Path:
    return Path(folder, Path(task["args"]["path"]).name).resolve()


def with_paths(recipe: dict, folder: str) -> dict:
    """An example's study names files from the top of the checkout."""
    if "task" not in recipe:
        return recipe
    path = file_of(recipe, folder)
    if not path.exists():
        sys.exit(f"error: {recipe['name']} needs {path}. Put it there, or choose others with ARGS='--models ...'.")
    return recipe | {"task": str(PIPELINE / recipe["task"]), "args": recipe["args"] | {"path": str(path)}}


def race(study, recipe: dict, entries: list[tuple[str, str]], rounds: int, seconds: float) -> dict:
    """By device and way: set-up seconds, items per second in each round, and peak memory."""
    command = [sys.executable, Path(__file__).with_name("contender.py"), study.layout.frozen(study.key)]
    processes, found = {}, {}
    for entry in entries:
        process = subprocess.Popen(
            [*command, json.dumps(recipe), *entry], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        if line := process.stdout.readline():
            processes[entry], found[entry] = process, {"setup": json.loads(line), "rates": []}
        elif entry[1] in MODES:
            sys.exit(f"error: {entry[1]} failed to start; its messages are above.")
        else:
            print(f"{entry[1]} failed to start, and is left out.")
    for number in range(rounds):
        for entry in random.Random(number).sample(list(processes), len(processes)):
            print(seconds, file=processes[entry].stdin)
            rate, found[entry]["memory"] = json.loads(processes[entry].stdout.readline())
            found[entry]["rates"].append(rate)
            time.sleep(0.1)  # Loader workers read on for a moment.
    for process in processes.values():
        process.communicate()
    return found


def ratio(ours: dict, theirs: dict | None) -> str:
    if theirs is None:
        return ""
    low, middle, high = np.percentile(np.divide(ours["rates"], theirs["rates"]), [25, 50, 75])
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def benchmark(study, recipe: dict, device: str, ceilings: dict, options: argparse.Namespace) -> None:
    name, plans = recipe["name"], {}
    if "dataset" in recipe:
        stage(study, "prepare", recipe["dataset"])
    stage(study, "check", name)
    for mode in {"tuned", "mixed"} & set(options.ways):
        cell = study.cell(f"{name}/{device}/{mode}")
        stage(study, "tune", cell.name)
        plans[mode] = Plan.read(study.layout.plan(cell.folder))
    entries = [(device, way) for way in options.ways] + [("cpu", "baseline")] * (device != "cpu")
    found, *later = (race(study, recipe, entries, options.rounds, options.seconds) for _ in range(options.starts))
    for entry, figures in found.items():
        figures["rates"] += [rate for again in later for rate in again[entry]["rates"]]
    flops = ModelCheck.read(study.check(name)).train_flops_per_item
    others = [figures for (_, way), figures in found.items() if way not in MODES]
    fastest = max(others, key=lambda figures: np.median(figures["rates"]), default=None)
    rows = []
    for (where, way), figures in found.items():
        plan, rate = plans.get(way, Plan()), np.median(figures["rates"])
        precision = next((each for each in plan.techniques if each in ceilings), "fp32")
        rows.append(
            {
                "way": way + f" on {where}" * (where != device) + " (fp32)" * (way == "mixed" and precision == "fp32"),
                "items/s": f"{rate:,.0f}",
                "x plain": ratio(figures, found.get((device, "plain"))),
                "x baseline": ratio(figures, found.get((device, "baseline"))),
                "x fastest peer": ratio(figures, fastest),
                **({"x CPU baseline": ratio(figures, found["cpu", "baseline"])} if device != "cpu" else {}),
                "of ceiling": f"{rate * flops / ceilings[precision]:.0%}" if where == device else "",
                "set-up s": f"{figures['setup']:.1f}" + f" + {plan.tune_seconds:.1f} tuning" * (way in plans),
                "peak MB": f"{figures['memory'] / 1e6:,.0f}",
            }
        )
    print(f"\n{name}\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}")
    print(*(f"{mode}: {', '.join(plan.techniques)}" for mode, plan in sorted(plans.items())), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with mnist*, cifar10* and the examples' files; or `sample`")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if visible_gpus().models else "cpu")
    parser.add_argument("--models", nargs="+", choices=list(RECIPES))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--starts", type=int, default=2, help="fresh processes each, as one can be lucky in its memory")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each process")
    parser.add_argument("--seconds", type=float, default=0.6, help="the length of a turn")
    options = parser.parse_args()
    possible = [
        name for name, recipe in RECIPES.items() if "dataset" in recipe or file_of(recipe, options.data).exists()
    ]
    recipes = [with_paths(RECIPES[name], options.data) for name in options.models or possible]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiler"  # Set-up times are cold ones.
        study = freeze(
            {
                "results": folder,
                "devices": list(dict.fromkeys([options.device, "cpu"])),
                "modes": list(MODES),
                "datasets": datasets(options.data, {recipe["dataset"] for recipe in recipes if "dataset" in recipe}),
                "experiments": recipes,
            }
        )
        stage(study, "probe", options.device)
        probe = Probe.read(study.probed(options.device))
        ceilings = ", ".join(f"{value / 1e9:,.0f} GFLOP/s in {key}" for key, value in probe.ceiling_flops.items())
        print(f"{probe.hardware.label}; torch {metadata.version('torch')}; ceiling {ceilings}; data: {options.data}")
        for recipe in recipes:
            benchmark(study, recipe, options.device, probe.ceiling_flops, options)


if __name__ == "__main__":
    main()
