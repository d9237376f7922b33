import subprocess
import sys

STAGES = """
import sys
from pathlib import Path
from devicebench.study.model import Study
from devicebench.train.run import train
from devicebench.tune.choose import tune

study = Study.read(Path("frozen.json"))
tune(study, study.cell("tiny/cpu/tuned"))
for cell in study.cells:
    train(study, cell, 0)
assert "torch._dynamo" not in sys.modules

import torchvision
assert torchvision.models.resnet18 and torchvision.ops.nms and torchvision.transforms.ToTensor
"""


def test_jobs_do_without_the_compiler_and_torchvision_stays_whole(project):
    project.write().ready().write(project.folder / "frozen.json")
    done = subprocess.run([sys.executable, "-c", STAGES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [run.status for run in project.records()] == ["ok", "ok"]
