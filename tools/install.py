"""Create the environment if there is none, and install devicebench into it unless it is up to date.

Any Python can start this file, so that one that is too old gets a message and not a SyntaxError.
"""

import argparse
import hashlib
import os
import subprocess
import sys

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
VERSION = "import sys; print('%d.%d' % sys.version_info[:2])"
TORCH_PINS = """
from importlib import metadata
print(*(d.name + '==' + d.version for d in metadata.distributions() if d.name in ('torch', 'torchvision')))
"""


def output(python, code):
    return subprocess.check_output([python, "-c", code], universal_newlines=True).strip()


def run(command, advice):
    if subprocess.call(command):
        sys.exit("error: " + advice)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv")
    parser.add_argument("--dev", action="store_true")
    parser.add_argument("--torch-index", default="")
    parser.add_argument("--torch-version", default="")
    options = parser.parse_args()
    python = os.path.join(options.venv, "bin", "python")
    exists = os.path.exists(python) and os.path.exists(os.path.join(options.venv, "bin", "pip"))

    base = python if exists else sys.executable
    version = output(base, VERSION)
    if [int(part) for part in version.split(".")] < [3, 11]:
        sys.exit(
            "error: devicebench needs Python 3.11 or newer, but %s is %s. Install a newer one and name it, "
            "as in: make run PYTHON=python3.12%s" % (base, version, " VENV=.venv-new" if exists else "")
        )

    with open(os.path.join(ROOT, "pyproject.toml"), "rb") as file:
        wanted = hashlib.sha256(file.read() + ROOT.encode("utf-8")).hexdigest()[:12]
    stamp = os.path.join(options.venv, ".devicebench-%s%s" % (wanted, "-dev" if options.dev else ""))
    choice = options.torch_index + options.torch_version
    torch_stamp = os.path.join(options.venv, ".devicebench-torch")
    chosen = open(torch_stamp).read() if os.path.exists(torch_stamp) else ""
    if (os.path.exists(stamp) or os.path.exists(stamp + "-dev")) and choice in ("", chosen):
        return

    if not exists:
        advice = "could not create the environment. On Debian and Ubuntu, install python3-venv."
        run([sys.executable, "-m", "venv", options.venv], advice)
    pip = [python, "-m", "pip", "--disable-pip-version-check"]
    if choice not in ("", chosen):
        torch = "torch==" + options.torch_version if options.torch_version else "torch>=2.9,<2.15"
        index = ["--index-url", options.torch_index] if options.torch_index else []
        # pip takes builds of one release for the same thing, so it must be told to replace it.
        again = ["--force-reinstall"] if output(python, TORCH_PINS) else []
        advice = "could not install that torch. Check TORCH and TORCH_VERSION."
        run(pip + ["install", torch, "torchvision"] + index + again, advice)
        with open(torch_stamp, "w") as file:
            file.write(choice)
    print("Installing devicebench into %s. With CUDA's libraries that is about 6 GB, once." % options.venv)
    sys.stdout.flush()
    # Naming the installed torch keeps pip from replacing it to suit the newest torchvision.
    pins = output(python, TORCH_PINS).split()
    advice = "the installation failed; pip's reason is above."
    if pins:
        advice += " This environment's %s is kept as it is, and must be 2.9 to 2.14." % pins[0]
    run(pip + ["install", "--quiet", "--editable", ROOT + ("[dev]" if options.dev else "")] + pins, advice)
    open(stamp, "w").close()


if __name__ == "__main__":
    main()
