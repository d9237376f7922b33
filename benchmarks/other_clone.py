"""Another clone's `tuned`, as one more way in speed.py. It is checked, tuned and run by that clone's own code."""

import json
import os
import subprocess
import sys
from pathlib import Path

GET_READY = """
import json, sys
from harness import freeze, stage

study, recipe = freeze(json.loads(sys.argv[1])), json.loads(sys.argv[2])
if "dataset" in recipe:
    stage(study, "prepare", recipe["dataset"])
stage(study, "check", recipe["name"])
stage(study, "tune", f"{recipe['name']}/{sys.argv[3]}/tuned")
print(study.layout.frozen(study.key))
"""


def tuned_contender(clone: Path, settings: dict, recipe: dict, device: str) -> list:
    """Return the command that starts it."""
    python = ["env", f"PYTHONPATH={clone / 'src'}{os.pathsep}{clone / 'benchmarks'}", sys.executable, "-P"]
    own = settings | {"results": f"{settings['results']}/{clone.name}", "experiments": [recipe]}
    frozen = subprocess.check_output([*python, "-c", GET_READY, json.dumps(own), json.dumps(recipe), device], text=True)
    return [*python, clone / "benchmarks" / "contender.py", frozen.strip(), json.dumps(recipe), device, "tuned"]
