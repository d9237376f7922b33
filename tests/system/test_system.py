"""Against the real Apptainer and Slurm, and from a real installation: `make test-system`.

The image is built once, without a registry. DEVICEBENCH_TEST_CACHE names a cache that keeps it between runs.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from devicebench.records import Run
from support import ROOT, TUTORIAL_MODEL, Project, planned_jobs, tiny, write_folders

CONTAINER = {"bootstrap": "debootstrap"}
pytestmark = pytest.mark.system


def needs(*programs, root=False):
    missing = [program for program in programs if not shutil.which(program)] + ["root"] * (root and os.geteuid() != 0)
    if missing and os.environ.get("CI"):
        pytest.fail(f"CI must provide {missing}")
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")


def run(*command, cwd, **env):
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    needs("apptainer", "debootstrap")
    cache = os.environ.get("DEVICEBENCH_TEST_CACHE") or str(tmp_path_factory.mktemp("image cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEVICEBENCH_CACHE", cache)
        project = Project(tmp_path_factory.mktemp("build")).write(container=CONTAINER)
        project.snakemake("download", "--sdm", "apptainer", env={"DEVICEBENCH_FAST_IMAGE": "1"})
        (manifest,) = project.folder.glob("results/image/*.json")
        yield Path(json.loads(manifest.read_text())["entry"])
    if "DEVICEBENCH_TEST_CACHE" not in os.environ:
        shutil.rmtree(cache)


def install(folder, requirement):
    """Into a new environment that borrows this one's dependencies, to spare 6 GB, but not its devicebench."""
    run(sys.executable, "-m", "venv", folder / "env", cwd=folder)
    (packages,) = folder.glob("env/lib/python*/site-packages")
    run(folder / "env/bin/pip", "install", "--no-deps", requirement, cwd=folder)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "empty").mkdir()
    where = run(folder / "env/bin/python", "-c", "import devicebench; print(devicebench.__file__)", cwd=folder)
    assert where.startswith(str(packages))
    return folder / "env/bin/devicebench"


def assert_quick_report(folder, output):
    summary = pd.read_csv(folder / "results/report/summary.csv")
    assert summary.experiment.nunique() == 2 and set(summary.status) == {"ok"} and (summary.test_accuracy >= 0.7).all()
    assert (folder / "results/report/report.html").exists() and "tutorials.yaml" in output
    return summary


def test_the_quick_study_from_a_wheel_in_the_cuda_image(image, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT, cwd=tmp_path)
    program, folder = install(tmp_path, *tmp_path.glob("*.whl")), tmp_path / "empty"
    output = run(program, "run", "--cores", 4, "--use-singularity", "--config", f"container={CONTAINER}", cwd=folder)
    assert set(assert_quick_report(folder, output).repeats) == {3}
    records = [Run.read(path) for path in folder.glob("results/runs/**/run.json")]
    assert {(each.image, "+cu" in each.versions["torch"]) for each in records} == {
        (f"devicebench-{image.parent.name}.sif", True)
    }


def test_the_quick_study_from_a_git_url(tmp_path):
    needs("git")
    program, folder = install(tmp_path, f"git+{ROOT.as_uri()}"), tmp_path / "empty"
    assert_quick_report(folder, run(program, "run", "--cores", 4, "--config", "repeats=1", "devices=cpu", cwd=folder))


def test_files_elsewhere_are_bound_and_the_hosts_packages_are_not(image, project, tmp_path):
    with tempfile.TemporaryDirectory(dir="/srv" if os.geteuid() == 0 else Path.home()) as name:
        elsewhere = Path(name)
        write_folders(elsewhere / "my data", 30)
        (elsewhere / "nets").mkdir()
        no_leak = "from importlib.util import find_spec\nassert not find_spec('snakemake') and not find_spec('leaked')"
        (elsewhere / "nets" / "net.py").write_text(no_leak + TUTORIAL_MODEL)
        (tmp_path / "host").mkdir()
        (tmp_path / "host" / "leaked.py").touch()
        experiment = tiny(model=f"{elsewhere}/nets/net.py:Net", dataset="mine", plan=["compile"], batch_size=12)
        keys = {"datasets": {"mine": str(elsewhere / "my data")}, "results": str(elsewhere / "out"), "modes": "tuned"}
        project.write(experiment, **keys, container={"image": str(image)})
        project.snakemake("--use-singularity", env={"PYTHONPATH": str(tmp_path / "host")})
        summary = pd.read_csv(elsewhere / "out/report/summary.csv")
        (plan,) = elsewhere.glob("out/runs/**/plan.json")
        assert (summary.status[0], summary.techniques[0]) == ("ok", "compile"), plan.read_text()

        project.write(experiment, **keys, container=CONTAINER | {"torch": "2.13.0"})
        jobs = [job.split()[0] for job in planned_jobs(project.snakemake("-n", "--use-singularity"))]
        assert jobs == ["Aggregating", "Checking", "Evaluating", "Getting", "Training", "Tuning", "Writing"]


def test_packages_are_added_to_a_ready_image_and_weights_reach_it(image, project, tmp_path):
    env = {"HF_HOME": str(tmp_path / "hugging face")}
    experiment = tiny(model="timm:resnet18.a1_in1k", pretrained=True, freeze="backbone", epochs=1)
    keys = {"modes": "baseline", "datasets": {"noise": {"path": "noise.npz", "size": 64}}}
    project.write(experiment, **keys, container={"image": str(image)})
    output = project.snakemake("download", "--use-singularity", env=env, succeeds=False)
    assert "container: {packages: [timm]}" in output

    project.write(experiment, **keys, container={"image": str(image), "packages": ["timm"]})
    project.snakemake("download", "--use-singularity", env=env)
    added = {path.name for path in project.folder.glob("results/image/*.packages/site-packages/*")}
    assert "timm" in added and not added & {"torch", "torchvision", "numpy"}
    project.snakemake("--use-singularity", env=env | {"https_proxy": "http://127.0.0.1:9"})
    (record,) = project.records()
    assert record.versions["timm"] and record.image.endswith("with timm")
    assert not planned_jobs(project.snakemake("-n", "--use-singularity", env=env))

    # This release needs torch 2.2.0, which must not take the place of the image's.
    project.write(experiment, **keys, container={"image": str(image), "packages": ["torchaudio==2.2.0"]})
    output = project.snakemake("download", "--use-singularity", env=env, succeeds=False)
    assert "depends on torch==2.2.0" in output and "must fit the image's torch" in output


PREEMPT = """
"$@" &
until ls results/frozen/study-* >/dev/null 2>&1; do sleep 0.2; done
echo 'half: [an edit' >study.yaml
until [ -n "$(find results/runs/long -name resume.pt 2>/dev/null)" ] || ! kill -0 $!; do sleep 0.2; done
scontrol requeue "$(squeue -h -t R -o '%i %k' | awk '/rule_train.*long/ {print $1}')"
wait $!
"""


def test_a_study_on_slurm_with_an_edit_a_preemption_and_a_gpu_request(image, tmp_path):
    needs("slurmctld", "slurmdbd", "mariadbd", "munged", "ip", "unshare", root=True)
    (tmp_path / "work").mkdir()
    request = {"gpu_model": "fake", "partition": "gpu", "memory": "3G", "runtime": "7m", "nodelist": "node"}
    project = Project(tmp_path / "work").write(
        tiny(name="long", epochs=200, devices="one"),
        tiny(name="short", devices=["ranks", "pair"]),
        devices=[
            {"name": "one", "threads": 1},
            {"name": "ranks", "count": 2, "threads": 1},
            {"name": "pair", "kind": "cuda", "count": 2, "threads": 1, "cluster": request | {"exclusive": True}},
        ],
        modes=["baseline"],
        container=CONTAINER,
    )
    snakemake = [sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", "--configfile", "study.yaml"]
    snakemake += ["--profile", ROOT / "profiles/slurm", "--use-singularity", "--latency-wait", 5]
    snakemake += ["--slurm-init-seconds-before-status-checks", 2, "--seconds-between-status-checks", 2]
    command = [ROOT / "tests/system/slurm.sh", tmp_path / "slurm", "bash", "-c", PREEMPT, "-", *snakemake]
    done = subprocess.run([*map(str, command)], cwd=project.folder, capture_output=True, text=True, timeout=900)

    # The GPUs are pretend, so their job gets as far as finding that out.
    summary = project.table().set_index("device")
    assert done.returncode == 1 and summary.status.to_dict() == {"one": "ok", "ranks": "ok", "pair": "failed"}
    assert "needs cuda:0, cuda:1" in summary.note["pair"] and "resumed" in summary.note["one"]
    assert all(run.image for run in project.records())
    jobs = (tmp_path / "slurm" / "jobs.txt").read_text().splitlines()
    assert not [job for job in jobs if "rule_image" in job or "rule_fetch" in job]
    (gpu_job,) = [job for job in jobs if "rule_train" in job and "pair" in job]
    print("As Slurm received it:", gpu_job)
    for part in ["|gpu|", "cpu=2,", "gres/gpu:fake=2", "mem=3G", "-t 7", "--exclusive", "--nodelist=node"]:
        assert part in gpu_job
