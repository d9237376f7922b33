"""What `make gpu-check` and the benchmark do when something is wrong, which needs no card."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from devicebench.config.load import read_yaml

ROOT = Path(__file__).parents[2]
GPU = "NVIDIA H100"
CONTENDER = """
import sys
way = sys.argv[1]
if way == "never starts":
    sys.exit(1)
print(0.5, flush=True)
for turn, _ in enumerate(sys.stdin):
    if way == "dies in a turn" and turn:
        sys.exit(1)
    print([100, 1], flush=True)
    if way == "dies between turns":
        sys.exit(1)
"""


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module("gpu_check")


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("speed")


def write_tables(folder, settings):
    summary, batches, inference = [], [], []
    for experiment in settings["experiments"]:
        for device in (each for each in settings["devices"] if each["name"] in experiment["devices"]):
            for mode in experiment["modes"]:
                cell = {"experiment": experiment["name"], "device": device["name"], "mode": mode, "items_per_second": 9}
                fine = {"status": "ok", "parity": "ok", "note": "", "test_loss": 1, "peak_memory_bytes": 5}
                summary.append(cell | fine | {"hardware": f"{GPU} (Xeon, 4 threads)"})
                for size in experiment["sweep"]:
                    fits = "memory_limit" not in device or size < max(experiment["sweep"])
                    outcome = {"status": "ok", "peak_memory_bytes": size} if fits else {"status": "out_of_memory"}
                    batches.append(cell | outcome | {"batch_size": size})
                for size in experiment["inference"]["batch_sizes"]:
                    figures = {"p50_seconds": 1, "p99_seconds": 2, "cost_per_million": 3}
                    inference.append(cell | figures | {"batch_size": size})
    for name, rows in {"summary": summary, "batches": batches, "inference": inference}.items():
        pd.DataFrame(rows).to_csv(folder / f"{name}.csv", index=False)


@pytest.mark.parametrize(
    ("name", "column", "value", "fault"),
    [
        ("summary.csv", "hardware", "Xeon, 4 threads", "it ran on Xeon"),
        ("summary.csv", "parity", "failed", "parity is failed"),
        ("summary.csv", "device", "cpu", "it has no row"),
        ("batches.csv", "status", "ok", "16384: 'out_of_memory'}, found"),
        ("batches.csv", "peak_memory_bytes", 7, "does not grow"),
        ("inference.csv", "p50_seconds", 5, "below p50_seconds"),
        ("inference.csv", "cost_per_million", None, "cost_per_million is [nan, nan]"),
    ],
)
def test_a_wrong_table_is_named(check, tmp_path, name, column, value, fault):
    settings = read_yaml(check.STUDY)
    write_tables(tmp_path, settings)
    assert list(check.faults_in_tables(tmp_path, settings, GPU)) == []
    pd.read_csv(tmp_path / name).assign(**{column: value}).to_csv(tmp_path / name, index=False)
    assert any(each.startswith(name) and fault in each for each in check.faults_in_tables(tmp_path, settings, GPU))


@pytest.mark.parametrize(("second", "faults"), [("<skipped/>", ["every gpu test was skipped"]), ("", [])])
def test_skipped_tests_do_not_pass(check, monkeypatch, second, faults):
    def content_pytest(*arguments, **_):
        outcomes = next(each.removeprefix("--junitxml=") for each in arguments if each.startswith("--junitxml="))
        Path(outcomes).write_text(f"<suite><testcase><skipped/></testcase><testcase>{second}</testcase></suite>")
        return subprocess.CompletedProcess(arguments, 0)

    monkeypatch.setattr(check, "python", content_pytest)
    assert list(check.gpu_tests()) == faults


def test_the_check_goes_on_after_a_step_fails(check, capsys):
    def broken():
        yield "a first fault"
        raise KeyError("status")

    assert check.run_steps({"tests": broken, "study": lambda: iter([])}) == 1
    said = capsys.readouterr().out
    assert all(part in said for part in ("tests: FAILED", "a first fault", "KeyError", "study: passed"))
    assert check.run_steps({"study": lambda: iter([])}) == 0


@pytest.mark.parametrize("side_by_side", [False, True])
def test_the_benchmark_goes_on_after_a_way_fails(speed, side_by_side):
    ways = ("never starts", "dies in a turn", "dies between turns", "plain")
    commands = {("cpu", way): [sys.executable, "-I", "-S", "-c", CONTENDER, way] for way in ways}
    options = argparse.Namespace(side_by_side=side_by_side, starts=2, rounds=2, seconds=0)
    assert speed.races(commands, options) == {("cpu", "plain"): {"setup": 0.5, "rates": [100] * 4, "memory": 1}}


def test_a_way_in_fp32_is_not_set_against_autocast(speed):
    found = {("cuda", way): {"rates": [rate]} for way, rate in {"plain": 1, "plain + autocast": 2, "tuned": 3}.items()}
    assert speed.fastest_peer(found, with_autocast=False) == {"rates": [1]}
    assert speed.fastest_peer(found, with_autocast=True) == {"rates": [2]}
