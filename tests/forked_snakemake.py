"""`python -m snakemake`, for a fork of a server that has imported it."""

import os
import sys

from snakemake.cli import main

# The Snakefile must find our package for itself, and the server has not seen this test's PYTHONPATH.
for name in [name for name in sys.modules if name.partition(".")[0] == "devicebench"]:
    del sys.modules[name]
sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
main()
