"""All that needs a card, offline: the gpu tests, a short benchmark, and a small study with its report."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))


def main(data: str = "sample") -> int:
    from devicebench.devices.hardware import visible_gpus

    if why := visible_gpus().why_none:
        sys.exit(f"error: gpu-check needs an NVIDIA GPU, but {why}.")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    study = ["results=results/gpu-check", "devices=cuda", "modes=baseline,tuned,mixed", "repeats=2"]
    # Cold compilation alone would take most of the time allowed; `make bench` has it.
    brief = [
        "--models",
        "lenet5",
        "resnet9",
        "--ways",
        "plain",
        "expert",
        "baseline",
        "tuned",
        "mixed",
        "--rounds",
        "5",
    ]
    steps = {
        "gpu tests": ["-m", "pytest", "tests/test_gpu.py"],
        "benchmark": ["benchmarks/speed.py", data, *brief, "--seconds", "0.3", "--starts", "1"],
        "study": ["-m", "snakemake", "--cores", "4", "--config", *study],
    }
    lines, failures = [], 0
    for name, arguments in steps.items():
        started = time.perf_counter()
        failed = subprocess.call([sys.executable, *arguments], cwd=ROOT) != 0
        failures += failed
        lines.append(f"{name}: {'FAILED' if failed else 'passed'} in {time.perf_counter() - started:.0f} s")
    print(*lines, sep="\n")
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
