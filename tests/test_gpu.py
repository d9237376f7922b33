"""The checks that need a card: `pytest -m gpu`."""

import pytest
import torch
from test_memory import HUNGRY, MB, swept

from devicebench.config.settings import Device
from devicebench.devices.runtime import without_tf32
from devicebench.errors import error_in
from devicebench.fast.pixels import Pixels
from devicebench.probe.matmul import probe
from devicebench.records import Evaluation, Inference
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


def test_pixels_are_bit_for_bit_the_cpus():
    images = torch.arange(256, dtype=torch.uint8).view(1, 16, 16, 1)
    on_gpu, on_cpu = (Pixels(torch.device(name), 0.13, 0.31)(images.to(name)) for name in ("cuda", "cpu"))
    assert torch.equal(on_gpu.cpu(), on_cpu)


def test_warm_up_does_not_warn_of_a_capturable_optimizer(project, recwarn):
    losses(workload(project, optimizer={"name": "adam"}), GRAPH)
    assert not [warning for warning in recwarn if "capturable" in str(warning.message)]


SMALL_GPU = {"name": "small", "kind": "cuda", "memory_limit": "2G"}


def test_auto_finds_what_fits_under_a_limit_that_allows_for_the_context(project):
    project.write(task(project, HUNGRY, batch_size=32, sweep="auto", epochs=0), devices=[SMALL_GPU], modes=["baseline"])
    found = swept(project, project.ready())
    assert found.largest.batch_size == 64 and found.trials[-1].status == "out_of_memory"
    assert 64 * 16 * MB <= found.largest.peak_memory_bytes < 1280 * MB


def test_a_gpu_that_runs_out_of_memory_is_told_what_would_fit(project):
    study = project.write(task(project, HUNGRY, batch_size=256), devices=[SMALL_GPU], modes=["baseline"]).ready()
    assert "micro_batches: 4 " in error_in(finish(project.stage(study, "train", study.cells[0].name, 0), False))


def test_a_sweep_past_the_whole_card_is_a_result(project):
    project.write(task(project, HUNGRY.replace("2**24", "2**36"), sweep=[8, 32]), devices=["cuda"], modes=["tuned"])
    assert [trial.status for trial in swept(project, project.ready()).trials] == ["ok", "out_of_memory"]


@pytest.mark.parametrize("mode", ["tuned", "mixed"])
def test_inference_keeps_the_graph(project, mode):
    (project.folder / "net.py").write_text(TUTORIAL_MODEL)
    study = project.write(tiny(model="net.py:Net", inference=[1, 8]), devices=["cuda"], modes=[mode]).run()
    for size in Inference.read(study.inference(study.cells[0])[0]).sizes:
        assert "cuda_graph" in size.techniques, size.dropped
        assert bool({"bf16", "fp16"} & set(size.techniques)) == (mode == "mixed"), size.dropped
        assert not [why for why in size.dropped.values() if "fails" in why or "eager" in why]
