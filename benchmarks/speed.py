"""Our three modes beside a plain script, its usual upgrades and an expert's loop.

Each runs in its own process, and they take turns, so that drift touches all alike. A ratio is the median,
with the quartiles, of the ratios within a round. A way that fails is left out, and the exit status is then 1.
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
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
from other_clone import tuned_contender
from tabulate import tabulate

from devicebench.config.experiment import MODES
from devicebench.config.load import read_yaml
from devicebench.config.spellings import folded
from devicebench.devices.hardware import cpu_has_bf16, visible_gpus
from devicebench.records import ModelCheck, Plan, Probe
from devicebench.study.code import PACKAGE, PIPELINE
from harness import freeze, stage

RESNET9 = {"model": "resnet9", "dataset": "cifar10", "epochs": 10, "optimizer": {"name": "sgd", "lr": 0.01}}
TUTORIALS = read_yaml(PIPELINE / "config" / "tutorials.yaml")["experiments"]
RECIPES = {each["model"]: each | {"name": each["model"]} for each in [*TUTORIALS, RESNET9 | {"batch_size": 64}]}
RECIPES["resnet18"] = RECIPES["resnet9"] | {"name": "resnet18", "model": "torchvision:resnet18"}
for example in ("gpt", "table"):
    RECIPES[example] = read_yaml(PIPELINE / "examples" / f"{example}.yaml")["experiments"][0] | {"name": example}
PEERS = [
    *("plain", "plain + workers", "plain + compile", "plain + reduce-overhead", "plain + autocast"),
    *("expert", "expert + reduce-overhead", "expert + autocast", "expert + autocast + reduce-overhead"),
]
WAYS = [*PEERS, *MODES]
SAMPLE_TEXT = PIPELINE / "docs" / "columns.md"


def ways_for(device: str) -> list[str]:
    """CUDA graphs need a GPU, and autocast pays only with 16-bit hardware."""
    if device == "cuda":
        return WAYS
    return [way for way in WAYS if "reduce-overhead" not in way and ("autocast" not in way or cpu_has_bf16())]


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
    if folder == "sample" and task["name"] == "gpt":
        return SAMPLE_TEXT
    return Path(folder, Path(task["args"]["path"]).name).resolve()


def with_paths(recipe: dict, folder: str) -> dict:
    """An example's study names files from the top of the checkout."""
    if "task" not in recipe:
        return recipe
    path = file_of(recipe, folder)
    if not path.exists():
        sys.exit(f"error: {recipe['name']} needs {path}. Put it there, or choose others with ARGS='--models ...'.")
    return recipe | {"task": str(PIPELINE / recipe["task"]), "args": recipe["args"] | {"path": str(path)}}


def contender(study, recipe: dict, entry: tuple[str, str]) -> list:
    script = Path(__file__).with_name("contender.py")
    return [sys.executable, script, study.layout.frozen(study.key), json.dumps(recipe), *entry]


def start(command: list) -> subprocess.Popen:
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)


def race(commands: dict, entries: list[tuple[str, str]], options: argparse.Namespace) -> dict:
    """By device and way: set-up seconds, items per second in each round, and peak memory. Failures are absent."""
    processes, found = {}, {}
    for group in [entries] if options.side_by_side else [[entry] for entry in entries]:
        processes |= {entry: start(commands[entry]) for entry in group}
        for entry in group:
            if line := processes[entry].stdout.readline():
                found[entry] = {"setup": json.loads(line), "rates": []}
    for number in range(options.rounds):
        for entry in random.Random(number).sample(list(found), len(found)):
            with suppress(BrokenPipeError):
                print(options.seconds, file=processes[entry].stdin)
            if line := processes[entry].stdout.readline():
                rate, found[entry]["memory"] = json.loads(line)
                found[entry]["rates"].append(rate)
            else:
                del found[entry]
            time.sleep(0.1)  # Loader workers read on for a moment.
    for process in processes.values():
        with suppress(BrokenPipeError):
            process.stdin.close()
    for process in processes.values():
        process.wait()
        process.stdout.close()
    return found


def races(commands: dict, options: argparse.Namespace) -> dict:
    """Only the ways that came through every start, so that their rounds pair up."""
    found = race(commands, list(commands), options)
    for _ in range(options.starts - 1):
        again = race(commands, list(found), options)
        found = {entry: found[entry] | {"rates": found[entry]["rates"] + again[entry]["rates"]} for entry in again}
    return found


def ratio(ours: dict, theirs: dict | None) -> str:
    if theirs is None:
        return ""
    low, middle, high = np.percentile(np.divide(ours["rates"], theirs["rates"]), [25, 50, 75])
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def fastest_peer(found: dict, with_autocast: bool) -> dict | None:
    peers = [each for (_, way), each in found.items() if way in PEERS and (with_autocast or "autocast" not in way)]
    return max(peers, key=lambda figures: np.median(figures["rates"]), default=None)


def table(found: dict, plans: dict, flops: float, ceilings: dict, options: argparse.Namespace) -> str:
    """A way in fp32 is set against the fastest peer in fp32, and one in 16 bits against the fastest of all."""
    device, rows = options.device, []
    half = next((each for each in ("bf16", "fp16") if each in ceilings), None)
    for (where, way), figures in found.items():
        plan, rate = plans.get(way, Plan()), np.median(figures["rates"])
        is_half = "autocast" in way or not {"bf16", "fp16"}.isdisjoint(plan.techniques)
        ceiling = ceilings.get(half if is_half else "fp32")
        label = way if where == device else f"{way} on {where}"
        row = {
            "way": f"{label} (fp32)" if way == "mixed" and not is_half else label,
            "items/s": f"{rate:,.0f}",
            "x plain": ratio(figures, found.get((device, "plain"))),
            "x baseline": ratio(figures, found.get((device, "baseline"))),
            "x fastest peer": ratio(figures, fastest_peer(found, with_autocast=is_half)),
        }
        for clone in options.against:
            row[f"x {clone.name}"] = ratio(figures, found.get((device, f"tuned at {clone.name}")))
        if device != "cpu":
            row["x CPU baseline"] = ratio(figures, found.get(("cpu", "baseline")))
        row["of ceiling"] = f"{rate * flops / ceiling:.0%}" if ceiling and where == device else ""
        tuning = f" + {plan.tune_seconds:.1f} tuning" if way in plans else ""
        row["set-up s, side by side" if options.side_by_side else "set-up s"] = f"{figures['setup']:.1f}{tuning}"
        row["peak MB"] = f"{figures['memory'] / 1e6:,.0f}"
        rows.append(row)
    return tabulate(rows, "keys", "github", disable_numparse=True)


def benchmark(study, settings: dict, recipe: dict, ceilings: dict, options: argparse.Namespace) -> list[str]:
    """Prints one model's table, and returns what failed."""
    name, device, plans = recipe["name"], options.device, {}
    try:
        if "dataset" in recipe:
            stage(study, "prepare", recipe["dataset"])
        stage(study, "check", name)
    except subprocess.CalledProcessError:
        return [f"{name}: every way"]
    entries = [(device, way) for way in options.ways]
    if device != "cpu":
        entries.append(("cpu", "baseline"))
    ready = list(entries)
    for mode in sorted({"tuned", "mixed"} & set(options.ways)):
        cell = study.cell(f"{name}/{device}/{mode}")
        try:
            stage(study, "tune", cell.name)
            plans[mode] = Plan.read(study.layout.plan(cell.folder))
        except subprocess.CalledProcessError:
            ready.remove((device, mode))
    commands = {entry: contender(study, recipe, entry) for entry in ready}
    for clone in options.against:
        commands[device, f"tuned at {clone.name}"] = tuned_contender(clone.resolve(), settings, recipe, device)
    found = races(commands, options)
    flops = ModelCheck.read(study.check(name)).train_flops_per_item
    print(f"\n{name}\n{table(found, plans, flops, ceilings, options)}")
    print(*(f"{mode}: {', '.join(plan.techniques)}" for mode, plan in plans.items()), sep="\n", flush=True)
    return [f"{name}: {way} on {where}" for where, way in entries if (where, way) not in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with mnist*, cifar10* and the examples' files; or `sample`")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="cuda requires a GPU; by default one is used if seen")
    parser.add_argument("--models", nargs="+", choices=list(RECIPES))
    parser.add_argument("--ways", nargs="+", choices=WAYS, help="by default all that suit the device")
    parser.add_argument(
        "--tf32",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="on a GPU, every way's matrix products may use TF32, the peers' and ours alike (default)",
    )
    parser.add_argument("--against", nargs="+", type=Path, default=[], help="other clones, whose tuned is timed too")
    parser.add_argument("--starts", type=int, default=2, help="fresh processes each, as one can be lucky in its memory")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each process")
    parser.add_argument("--seconds", type=float, default=0.6, help="the length of a turn")
    parser.add_argument(
        "--side-by-side",
        action="store_true",
        help="a model's ways start and compile at once, before any is timed; set-up and autotuning are then disturbed",
    )
    options = parser.parse_args()
    options.device = options.device or ("cuda" if visible_gpus().models else "cpu")
    options.ways = list(dict.fromkeys(options.ways or ways_for(options.device)))
    possible = [
        name for name, recipe in RECIPES.items() if "dataset" in recipe or file_of(recipe, options.data).exists()
    ]
    tf32 = options.tf32 and options.device == "cuda"
    precision = {"tf32": True} if tf32 else {}
    recipes = [with_paths(RECIPES[name], options.data) | precision for name in options.models or possible]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiler"  # Set-up times are cold ones.
        settings = {
            "results": folder,
            "devices": list(dict.fromkeys([options.device, "cpu"])),
            "modes": list(MODES),
            "datasets": datasets(options.data, {recipe["dataset"] for recipe in recipes if "dataset" in recipe}),
            "experiments": recipes,
        }
        study = freeze(settings)
        try:
            stage(study, "probe", options.device)
        except subprocess.CalledProcessError:
            sys.exit(f"error: nothing was measured, since {options.device} cannot be used. The cause is above.")
        probe = Probe.read(study.probed(options.device))
        ceilings = ", ".join(f"{value / 1e9:,.0f} GFLOP/s in {key}" for key, value in probe.ceiling_flops.items())
        print(f"{probe.hardware.label}; torch {metadata.version('torch')}; ceiling {ceilings}; data: {options.data}")
        if options.device == "cuda":
            print(f"TF32 in matrix products is {'on' if tf32 else 'off'} for every way.")
        failures = []
        for recipe in recipes:
            for failure in benchmark(study, settings, recipe, probe.ceiling_flops, options):
                print(f"FAILED {failure}", flush=True)
                failures.append(failure)
    if failures:
        sys.exit(f"error: these failed, and their messages are above: {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
