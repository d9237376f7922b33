import random
import weakref
from statistics import median
from types import SimpleNamespace

import pytest
from torch import nn

from devicebench.fast import Batches, graph, step
from devicebench.fast.nested import shapes
from devicebench.fast.updates import Updates
from devicebench.measure import training_tuner, tune, tuning_trials
from devicebench.measure.step_errors import Differs
from devicebench.measure.tuning_trials import time_ratio
from devicebench.measure.verifier import Verifier
from devicebench.records import Plan
from small_tasks import LINE
from support import TUTORIAL_MODEL, tiny

GRAPH = ["resident", "fused_optimizer", "cuda_graph"]


def plan(project, source=None, mode="tuned", **experiment):
    if source:
        (project.folder / "net.py").write_text(source)
        experiment["model"] = "net.py:Net"
    study = project.write(tiny(**experiment), modes=[mode]).ready()
    return Plan.read(study.layout.plan(study.cells[0].folder))


def test_a_model_that_uses_view_keeps_channels_last(project):
    found = plan(project, TUTORIAL_MODEL)
    assert {"channels_last", "reshape_views", "fused_optimizer"} <= set(found.techniques)
    assert "no layers" in found.dropped["pool_first"]
    assert "too short" in found.dropped["pad_channels"] and found.tune_seconds > 0


def test_a_technique_that_changes_the_result_is_dropped(project):
    by_layout = TUTORIAL_MODEL.replace("x.view(-1, 8 * 5 * 5)", "x.as_strided((x.size(0), 200), (200, 1))")
    assert "the plain step's" in plan(project, by_layout).dropped["channels_last"]


def test_a_technique_that_fails_is_dropped(project):
    choosy = TUTORIAL_MODEL.replace("        x = x.view", "        assert x.is_contiguous()\n        x = x.view")
    found = plan(project, choosy)
    assert "fails on this model" in found.dropped["channels_last"] and "fused_optimizer" in found.techniques


def test_in_mixed_the_other_techniques_are_checked_as_strictly(project, monkeypatch):
    monkeypatch.setattr("devicebench.devices.hardware.cpu_has_bf16", lambda: True)
    by_layout = TUTORIAL_MODEL.replace("x.view(-1, 8 * 5 * 5)", "x.as_strided((x.size(0), 200), (200, 1)) / 100")
    found = plan(project, by_layout, mode="mixed")
    assert "bf16" in found.techniques and "the plain step's" in found.dropped["channels_last"]


@pytest.mark.parametrize(("ratio", "kept"), [(0.8, True), (1.2, False)])
def test_trials_decide(project, monkeypatch, ratio, kept):
    monkeypatch.setattr(training_tuner, "time_ratio", lambda *_: ratio)
    found = plan(project, epochs=10**6, tune_budget=60)
    assert ("channels_last" in found.techniques, "pad_channels" in found.techniques) == (kept, kept)
    assert "compile" not in [*found.techniques, *found.dropped]


def test_a_trial_gives_the_challengers_time_over_the_holders():
    def taking(seconds):
        return SimpleNamespace(step_seconds=seconds, time=lambda steps: seconds)

    assert time_ratio(taking(0.01), taking(0.04), seconds=1) == 0.25


@pytest.mark.parametrize(("true_ratio", "usual_turns"), [(0.95, range(12, 31)), (0.6, [7]), (1.4, [7])])
def test_a_close_trial_goes_on_until_it_is_clear(true_ratio, usual_turns):
    noise, turns, verdicts = random.Random(0), [], []

    def taking(seconds):
        def time(steps):
            turns[-1] += 0.5
            return seconds * noise.lognormvariate(0, 0.05)

        return SimpleNamespace(step_seconds=seconds, time=time)

    for _ in range(200):
        turns.append(0)
        verdicts.append(time_ratio(taking(0.01 * true_ratio), taking(0.01), seconds=10) < 0.98)
    assert verdicts.count(true_ratio < 1) >= 186 and median(turns) in usual_turns


def test_the_budget_follows_the_projected_run_and_not_the_time_limit(project, monkeypatch):
    monkeypatch.setattr(training_tuner, "time_ratio", lambda *_: 0.8)
    study = project.write(tiny(epochs=10**6, tune_budget=60), modes=["tuned"], time_limit=1e-6).ready()
    assert "pad_channels" in Plan.read(study.layout.plan(study.cells[0].folder)).techniques


@pytest.mark.parametrize(("loading_seconds", "kept"), [(1e-9, False), (1.0, True)])
def test_a_cpu_gets_loader_workers_only_where_loading_matters(project, monkeypatch, loading_seconds, kept):
    monkeypatch.setattr(training_tuner, "time_ratio", lambda *_: 1.0)
    monkeypatch.setattr(training_tuner, "loading_seconds", lambda source: loading_seconds)
    (project.folder / "task.py").write_text(LINE)
    monkeypatch.setattr("devicebench.measure.training_tuner.RESIDENT_SHARE", 0)
    study = project.write({"task": "task.py", "epochs": 10**6, "tune_budget": 60}, modes=["tuned"]).ready()
    assert ("prefetch" in Plan.read(study.layout.plan(study.cells[0].folder)).techniques) == kept


def test_a_loaders_time_leaves_out_its_start(monkeypatch):
    now = [0.0]

    def steps(start, stop):
        for number in range(start, stop):
            now[0] += 0.5 if number else 100
            yield

    monkeypatch.setattr(tuning_trials, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    assert tuning_trials.loading_seconds(SimpleNamespace(steps=steps)) == 0.5


def test_a_pinned_plan_is_used_as_far_as_it_applies(project):
    found = plan(project, plan=["pad_channels", "cuda_graph", "resident"])
    assert (found.techniques, found.dropped) == (["resident", "pad_channels"], {"cuda_graph": "it needs a GPU"})


def test_data_that_would_crowd_the_device_is_streamed(project, monkeypatch):
    monkeypatch.setattr("devicebench.devices.hardware.free_memory_bytes", lambda: 100_000)
    assert "streamed" in plan(project).dropped["resident"]


@pytest.mark.parametrize("has_bf16", [True, False])
def test_mixed_uses_bf16_or_says_why_not(project, monkeypatch, has_bf16):
    monkeypatch.setattr("devicebench.devices.hardware.cpu_has_bf16", lambda: has_bf16)
    found = plan(project, mode="mixed")
    assert ("bf16" in found.techniques, "no bf16 instructions" in found.dropped.get("bf16", "")) == (
        has_bf16,
        not has_bf16,
    )


def test_the_check_catches_the_ways_in_which_a_graph_goes_wrong(project, monkeypatch):
    verifier = Verifier(project.write(modes=["baseline"]).workload())
    verifier.verify(GRAPH)
    with monkeypatch.context() as stale_batch:
        replay, firsts = graph.Graphs.__call__, {}
        stale_batch.setattr(
            graph.Graphs, "__call__", lambda self, tensors: replay(self, firsts.setdefault(shapes(tensors), tensors))
        )
        with pytest.raises(Differs):
            verifier.verify(GRAPH)
    call = step.TrainStep.__call__
    monkeypatch.setattr(step.TrainStep, "__call__", lambda self, batch, lr=None: call(self, batch))
    with pytest.raises(Differs, match="update"):
        verifier.verify(GRAPH)


def test_resident_batches_that_differ_are_dropped(project, monkeypatch):
    decode = Batches.decode
    monkeypatch.setattr(
        Batches, "decode", lambda self, *given: [each + self._resident for each in decode(self, *given)]
    )
    assert "not the plain loader's" in plan(project, plan=["resident"]).dropped["resident"]


@pytest.mark.slow
def test_a_model_that_magnifies_rounding_keeps_its_layout_but_not_a_fault(project, monkeypatch):
    datasets = {"noise": {"path": "noise.npz", "size": 32}}
    project.write(tiny(model="torchvision:mobilenet_v2"), devices="cpu", modes=["baseline"], datasets=datasets)
    verifier = Verifier(project.workload())
    verifier.verify(["channels_last"])
    call = step.TrainStep.__call__
    monkeypatch.setattr(step.TrainStep, "__call__", lambda self, batch, lr=None: call(self, batch))
    with pytest.raises(Differs, match="update"):
        verifier.verify(["channels_last"])


@pytest.mark.parametrize(("seconds", "kept"), [(0.8, True), (1.2, False)])
def test_a_large_model_is_tried_with_one_step_at_a_time(project, monkeypatch, seconds, kept):
    def time_alone(contender, _):
        alive.add(contender.step)
        assert len(alive) == 1
        return seconds if "pad_channels" in contender.step.techniques else 1.0

    alive = weakref.WeakSet()
    monkeypatch.setattr("devicebench.tasks.workload.MOST_SMALL_PARAMETERS", 0)
    monkeypatch.setattr(tune, "_suited", lambda _: ["pad_channels"])
    monkeypatch.setattr(training_tuner, "time_alone", time_alone)
    found = plan(project, epochs=10**6)
    assert ("pad_channels" in found.techniques) == kept and "fails" not in str(found.dropped)


def test_a_fault_in_one_small_tensor_is_caught(project, monkeypatch):
    (project.folder / "net.py").write_text(TUTORIAL_MODEL)
    verifier = Verifier(project.write(tiny(model="net.py:Net"), modes=["baseline"]).workload())
    apply = Updates.apply

    def verify_with(fault):
        def faulty(updates):
            if not updates.optimizer.param_groups[0]["fused"]:
                return apply(updates)
            before = [parameter.detach().clone() for parameter in updates.parameters]
            fault(updates.parameters[-1], before[-1], lambda: apply(updates))

        monkeypatch.setattr(Updates, "apply", faulty)
        verifier.verify(["fused_optimizer"])

    verify_with(lambda bias, before, update: update())
    with pytest.raises(Differs, match=r"gradient of fc.bias is 1.0% off"):
        verify_with(lambda bias, before, update: (bias.grad.mul_(1.01), update()))
    with pytest.raises(Differs, match=r"update of fc.bias is 10.0% off"):
        verify_with(lambda bias, before, update: (update(), bias.data.lerp_(before, 0.1)))
    with pytest.raises(Differs, match=r"fc.bias stands still"):
        verify_with(lambda bias, before, update: (update(), bias.data.copy_(before)))
    monkeypatch.setattr(Updates, "apply", apply)
    forward = nn.BatchNorm2d.forward
    monkeypatch.setattr(
        nn.BatchNorm2d, "forward", lambda norm, x: (forward(norm, x), norm.num_batches_tracked.sub_(1))[0]
    )
    with pytest.raises(Differs, match=r"num_batches_tracked stands still"):
        verifier.verify(["fused_optimizer"])
