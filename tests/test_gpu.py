"""The checks that need a card: `pytest -m gpu`."""

import pytest
import torch

from devicebench.config.settings import Device
from devicebench.devices.runtime import without_tf32
from devicebench.probe.matmul import probe
from devicebench.records import Evaluation
from devicebench.train.run import train
from support import TUTORIAL_MODEL, finish, tiny
from test_fast import ALL, OPTIMIZERS, RECIPE, losses
from test_tasks import LINE, TAGGER, task, weights

pytestmark = pytest.mark.gpu
GRAPH = [*ALL, "cudnn_autotune", "cuda_graph"]


def workload(project, **experiment):
    project.write(tiny(**{"model": "cifar-cnn"} | RECIPE | experiment), devices=["cuda"], modes=["baseline"])
    return project.workload("cuda")


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: optimizer["name"])
@pytest.mark.parametrize("techniques", [GRAPH, GRAPH[1:]], ids=["resident", "streamed"])
def test_the_graph_follows_baseline_through_a_schedule_and_short_batches(project, optimizer, techniques):
    work = workload(project, optimizer=optimizer)
    with without_tf32():
        torch.testing.assert_close(losses(work, techniques), losses(work, None), rtol=1e-3, atol=0)


@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_mixed_precision_in_a_graph(project, half):
    work = workload(project)
    if half == "bf16" and work.team.opened.half_precision() != half:
        pytest.skip("this GPU has no bf16")
    torch.testing.assert_close(losses(work, [*GRAPH, half]), losses(work, GRAPH), rtol=0.05, atol=0)


def test_a_compiled_step_in_a_graph(project):
    work = workload(project)
    with without_tf32():
        torch.testing.assert_close(losses(work, [*GRAPH, "compile"]), losses(work, None), rtol=1e-3, atol=0)


def test_an_epoch_never_waits_for_the_gpu(project):
    work = workload(project)
    step = work.step(work.model(0), work.batches(0, GRAPH), GRAPH)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = [step(batch, 0.01 / (1 + number)) for number, batch in enumerate(step.batches.epoch(0))]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len({loss.item() for loss in found}) == 7


def test_a_study_keeps_the_graph_and_passes_parity(project):
    (project.folder / "net.py").write_text(TUTORIAL_MODEL)
    experiment = tiny(model="net.py:Net", epochs=6, optimizer={"lr": 0.01})
    study = project.write(experiment, devices=["cpu", "cuda"], modes=["baseline", "tuned", "mixed"]).run()
    summary = project.table()
    assert set(summary.parity) == {"ok"} and (summary.test_accuracy > 0.9).all()
    assert all("cuda_graph" in techniques for techniques in summary.techniques[4:])
    assert Evaluation.read(study.evaluations(study.cells[0])["cuda"]).scores[0].strict.rows == 30


def test_a_model_that_syncs_trains_without_the_graph(project):
    syncing = TUTORIAL_MODEL.replace("        x = x.view", "        if x.sum() < 0: x = -x\n        x = x.view")
    (project.folder / "net.py").write_text(syncing)
    project.write(tiny(model="net.py:Net"), devices=["cuda"], modes=["tuned"]).run()
    assert "cuda_graph" in project.records()[0].plan.dropped and project.table().status[0] == "ok"


@pytest.mark.parametrize("parallel", ["ddp", "dp"])
def test_all_gpus_together_end_with_one_gpus_weights(project, monkeypatch, parallel):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    devices = ["cuda", {"name": "all", "kind": "cuda", "count": torch.cuda.device_count(), "parallel": parallel}]
    study = project.write(tiny(optimizer={"name": "sgd", "lr": 0.1}), devices=devices, modes=["baseline"]).ready()
    with without_tf32():
        train(study, study.cells[0], 0)
    finish(project.stage(study, "train", study.cells[1].name, 0))
    one, many = (torch.load(study.runs(cell)[0] / "model.pt") for cell in study.cells)
    torch.testing.assert_close(many, one, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("source", "has_graph"), [(LINE, True), (TAGGER, False)], ids=["fixed", "varying"])
def test_a_task_on_a_gpu_learns_what_it_does_on_the_cpu(project, source, has_graph):
    experiment = task(project, source, steps=12, grad_clip=0.5, schedule="cosine", tune_budget=0)
    study = project.write(experiment, devices=["cpu", "cuda"]).run()
    summary = project.table()
    assert set(summary.parity) == {"ok"} and ("cuda_graph" in summary.techniques[3]) == has_graph
    for cell in (2, 3):
        torch.testing.assert_close(weights(study, cell), weights(study), rtol=1e-3, atol=1e-4)


def test_the_probe_on_a_gpu():
    found = probe(Device.model_validate("cuda"))
    assert found.hardware.gpus and found.hardware.driver and found.norm == pytest.approx(141_421, rel=1e-3)
