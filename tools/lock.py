"""Rewrite requirements.lock with uv, and the image's pins from it. The arguments go to `uv pip compile`."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from install import LOCK, ROOT, pip_install, run, without_torch

IMAGE_PINS = Path(ROOT, "containers", "requirements.txt")
IMAGE_HEADER = """\
# Written by `make lock`: pyproject.toml's `image` group at the versions of requirements.lock, for Python 3.11.
# torch, torchvision and the CUDA libraries that they pin are chosen by the study's `container` keys.
"""


def main() -> None:
    # In an environment of its own, since the project's cannot be installed while the lock is out of date.
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        run([*pip_install(f"{folder}/bin/python"), "--quiet", "uv>=0.8"], "could not install uv.")
        resolve = [f"{folder}/bin/uv", "--directory", ROOT, "pip", "compile", "--python-version=3.11", "--no-annotate"]
        everywhere = ["pyproject.toml", "--extra=dev", "--universal", "--custom-compile-command=make lock"]
        run(
            [*resolve, *everywhere, "--quiet", "--output-file", LOCK, *sys.argv[1:]],
            "no versions fit pyproject.toml; uv's reason is above.",
        )
        image = ["--group=image", "--python-platform=x86_64-manylinux_2_36", "--constraints", Path(LOCK).name]
        pins = subprocess.check_output([*resolve, *image, "--no-header"], text=True)
    IMAGE_PINS.write_text(IMAGE_HEADER + without_torch(pins))


if __name__ == "__main__":
    main()
