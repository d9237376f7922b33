"""Time and heap memory of `prepare`, on an image folder and on ten times as many images."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from devicebench.study.code import PIPELINE
from harness import freeze


def measure(data: Path, scratch: Path) -> None:
    experiments = [{"model": "lenet5", "dataset": "images"}]
    study = freeze(
        {"results": str(scratch), "cache": str(scratch), "datasets": {"images": str(data)}, "experiments": experiments}
    )
    command = [sys.executable, "-P", PIPELINE / "scripts/prepare.py", study.layout.frozen(study.key), "images"]
    started, heap = time.perf_counter(), 0
    process = psutil.Popen(command)
    while process.poll() is None:
        memory = process.memory_info()
        heap = max(heap, memory.rss - memory.shared)
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    print(f"  {time.perf_counter() - started:.1f} s, peak heap {heap / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/CLASS/* and test/CLASS/*")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as name:
        once, tenfold = Path(shutil.copytree(data, Path(name, "once"))), Path(name, "tenfold")
        for image in once.glob("*/*/*"):
            folder = tenfold / image.parent.relative_to(once)
            folder.mkdir(parents=True, exist_ok=True)
            for copy in range(10):
                os.link(image, folder / f"{copy}-{image.name}")
        for source in (once, tenfold):
            measure(source, Path(name, "scratch"))
