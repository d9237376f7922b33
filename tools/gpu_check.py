"""All that needs a card, offline: the gpu tests, a short benchmark, and a small study with its report."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RESULTS = "results/gpu-check"
# Cold compilation for the peer would take most of the time allowed; `make bench` has it.
BENCHMARK = "--models lenet5 resnet9 --ways plain expert baseline tuned mixed --starts 1 --rounds 5 --seconds 0.3"
STUDY = f"results={RESULTS} devices=cuda modes=baseline,tuned,mixed repeats=2"


def python(*arguments: str) -> bool:
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    return subprocess.call([sys.executable, *arguments], cwd=ROOT, env=os.environ | {"PYTHONPATH": path}) == 0


def main(data: str = "sample") -> int:
    # Without a GPU that torch can use, the tests would all be skipped, and pass.
    if not python("-c", "from devicebench.doctor import TRY_DEVICE; exec(TRY_DEVICE)", "cuda"):
        return 1
    shutil.rmtree(ROOT / RESULTS, ignore_errors=True)  # Or a second check would train nothing.
    steps = {
        "gpu tests": ["-m", "pytest", "tests/test_gpu.py"],
        "benchmark": ["benchmarks/speed.py", data, *BENCHMARK.split()],
        "study": ["-m", "snakemake", "--cores", "4", "--config", *STUDY.split()],
    }
    outcomes = {}
    for name, arguments in steps.items():
        started = time.perf_counter()
        outcomes[name] = python(*arguments), time.perf_counter() - started
    for name, (passed, seconds) in outcomes.items():
        print(f"{name}: {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    print(f"In all: {sum(seconds for _, seconds in outcomes.values()) / 60:.1f} minutes")
    return sum(not passed for passed, _ in outcomes.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
