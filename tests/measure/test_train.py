import errno
import os
import signal
import subprocess
import time

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from devicebench.errors import UserError
from devicebench.measure import journal
from devicebench.measure.evaluate import evaluate
from devicebench.measure.phases import measure_phases
from devicebench.measure.train import train
from devicebench.pipeline.stage import explain
from devicebench.records import Evaluation, Measurement
from devicebench.results import runs
from devicebench.results.aggregate import aggregate
from devicebench.results.report.sections.profile import diagnosis
from devicebench.results.report.sections.take_home import lines_for
from devicebench.tasks.pictures import Pictures
from support import TUTORIAL_MODEL, finish, job_of, same_weights, tiny, wait_for

DDP = {"name": "two", "count": 2, "threads": 1}


def first_run(study, cell=0):
    return study.runs(study.cells[cell])[0]


def test_a_run_learns_and_leaves_its_files(project):
    experiment = tiny(epochs=3, batch_size=2, optimizer={"lr": 2e-3}, target_accuracy=0.9, tune_budget=0)
    study = project.write(experiment, experiment | {"name": "all", "checkpoints": "all"}, modes=["tuned"]).run()
    folder = first_run(study)
    run = Measurement.read(folder / "run.json")
    assert project.table().test_accuracy[0] == run.epochs[-1].test_accuracy >= 0.9
    assert [epoch.rows for epoch in run.epochs] == [101] * 3
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["epoch-003.pt"]
    assert len(list((first_run(study, 1) / "checkpoints").iterdir())) == 3
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [point.step for point in events.Scalars("train/step_loss")] == [100]
    assert [point.value for point in events.Scalars("test/loss")] == pytest.approx([e.test_loss for e in run.epochs])
    assert same_weights(folder, first_run(study, 1))


def test_repeats_differ_and_each_is_reproducible(project):
    (project.folder / "net.py").write_text(TUTORIAL_MODEL)
    experiment = tiny(model="net.py:Net", tune_budget=0)  # A trial could fall either way.
    study = project.write(experiment, repeats=2, modes=["tuned"]).run()
    shifted = project.write(experiment, seed=1, modes=["tuned"]).run()
    zero, one = study.runs(study.cells[0])
    assert same_weights(one, first_run(shifted)) and not same_weights(zero, one)


def test_time_limit_gives_a_speed_and_a_projection_but_no_accuracy(project):
    project.write(tiny(epochs=50), devices=["cpu", {"name": "brief", "time_limit": 1e-6}], modes=["tuned"]).run()
    timed = project.table().iloc[1]
    assert (timed.status, project.records()[0].epochs[0].rows) == ("timed", 16)
    assert timed.epoch_seconds == pytest.approx(timed.train_seconds * 101 / 16)
    assert timed.projected_train_seconds == pytest.approx(50 * timed.epoch_seconds)
    assert timed.speedup > 0 and timed.isna().test_accuracy and "projection" in timed.note


def test_weights_with_no_epochs_are_only_evaluated(project):
    trained = project.write(modes=["baseline"]).run()
    accuracy = project.table().test_accuracy[0]
    project.write(tiny(epochs=0, weights=str(first_run(trained) / "model.pt"))).run()
    summary = project.table()
    assert summary.test_accuracy.tolist() == [accuracy] * 2
    assert summary.epoch_seconds.isna().all() and summary.status.tolist() == ["ok", "ok"]


def test_a_loss_that_diverges_fails_the_run(project):
    with pytest.raises(UserError, match=r"loss became (NaN|infinite) in epoch 1.*Lower"):
        project.write(tiny(optimizer={"name": "sgd", "lr": 1e20})).run()


def test_a_last_step_that_diverges_gets_no_accuracy(project):
    with pytest.raises(UserError, match="NaN or infinite outputs"):
        project.write(tiny(epochs=1, batch_size=101, optimizer={"name": "sgd", "lr": 1e30})).run()


def test_a_model_edited_while_its_job_queued_is_refused(project):
    (project.folder / "net.py").write_text(TUTORIAL_MODEL)
    study = project.write(tiny(model="net.py:Net"), modes=["baseline"]).ready()
    (project.folder / "net.py").write_text(TUTORIAL_MODEL.replace("0.2", "0.3"))
    with pytest.raises(UserError, match="changed after the study started"):
        train(study, study.cells[0], 0)


def fill_the_disk_in_epoch_three(study, monkeypatch):
    fsync = os.fsync

    def full(descriptor):
        if (first_run(study) / "checkpoints" / "epoch-003.pt").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(os, "fsync", full)
        train(study, study.cells[0], 0)
    assert "Free some space" in explain(caught.value)
    assert not list(first_run(study).rglob("*.part")) and not (first_run(study) / "run.json").exists()


@pytest.mark.parametrize("mode", ["baseline", "tuned"])
def test_a_run_resumes_to_exactly_the_same_weights(project, monkeypatch, mode):
    (project.folder / "net.py").write_text(TUTORIAL_MODEL)
    experiment = tiny(model="net.py:Net", epochs=4, schedule="cosine", augment=["crop", "flip"], tune_budget=0)
    whole = project.write(experiment, modes=[mode], results="whole").run()
    study = project.write(experiment, modes=[mode]).ready()
    fill_the_disk_in_epoch_three(study, monkeypatch)
    before = Measurement.model_validate_json(torch.load(first_run(study) / journal.RESUME)["run"])
    project.run()
    (run,) = project.records()
    assert same_weights(first_run(study), first_run(whole))
    assert run.resumed_after == [2] and run.epochs[:2] == before.epochs and len(run.epochs) == 4
    assert "resumed" in project.table().note[0]
    events = EventAccumulator(str(first_run(study) / "tensorboard")).Reload()
    assert [point.step for point in events.Scalars("train/loss")] == [1, 2, 3, 4]


def test_state_from_other_settings_is_not_resumed(project, monkeypatch):
    other = project.write(tiny(epochs=4, optimizer={"lr": 0.01}), modes=["baseline"], results="other").ready()
    fill_the_disk_in_epoch_three(other, monkeypatch)
    study = project.write(tiny(epochs=4), modes=["baseline"]).ready()
    first_run(study).mkdir(parents=True)
    (first_run(other) / journal.RESUME).rename(first_run(study) / journal.RESUME)
    project.run()
    assert project.records()[0].resumed_after == []


def test_a_surviving_trainer_does_not_share_its_folder(project):
    study = project.write(tiny(epochs=30), modes=["baseline"]).ready()
    survivor = project.stage(study, "train", study.cells[0].name, 0)
    wait_for((first_run(study) / journal.RESUME).exists)
    train(study, study.cells[0], 0)
    assert "epoch 30/30" in finish(survivor)
    assert project.records()[0].resumed_after == [] and len(project.records()[0].epochs) == 30


@pytest.mark.parametrize("mode", ["baseline", "tuned"])
@pytest.mark.slow
def test_two_ranks_end_with_the_single_processs_weights(project, mode):
    # 101 images in batches of 25: the ranks get 13 and 12, and of the last batch one gets nothing.
    experiment = tiny(epochs=1, batch_size=25, optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9}, augment="flip")
    study = project.write(experiment, devices=["cpu", DDP], modes=[mode]).ready()
    train(study, study.cells[0], 0)
    assert finish(project.stage(study, "train", study.cells[1].name, 0)).count("epoch 1/1") == 1
    single, team = (torch.load(first_run(study, cell) / "model.pt") for cell in (0, 1))
    torch.testing.assert_close(team, single, rtol=1e-4, atol=1e-6)
    one, two = project.records()
    assert two.epochs[0].train_loss == pytest.approx(one.epochs[0].train_loss, rel=1e-5)


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_and_the_rerun_resumes_exactly(project):
    (project.folder / "net.py").write_text(TUTORIAL_MODEL)
    study = project.write(tiny(model="net.py:Net", epochs=20), devices=[DDP], modes=["tuned"]).ready()
    folder, arguments = first_run(study), ("train", study.cells[0].name, 0)
    finish(project.stage(study, *arguments))
    whole = folder.rename(folder.with_name("whole"))

    job = project.stage(study, *arguments)
    wait_for((folder / journal.RESUME).exists)
    ranks = job_of(job).children(recursive=True)
    ranks[-1].send_signal(signal.SIGKILL)
    assert "killed by SIGKILL" in finish(job, succeeds=False)
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)

    assert "resuming after epoch" in finish(project.stage(study, *arguments))
    assert same_weights(folder, whole)


@pytest.mark.slow
def test_ranks_die_with_their_launcher(project):
    study = project.write(tiny(epochs=10**6), devices=[DDP], modes=["baseline"]).ready()
    job = project.stage(study, "train", study.cells[0].name, 0)
    wait_for((first_run(study) / journal.RESUME).exists)
    ranks = job_of(job).children()
    job.kill()
    finish(job, succeeds=False)  # It returns only when no rank holds the pipe any more.
    assert len(ranks) == 2


def test_altered_weights_fail_the_parity_check(project):
    study = project.write(modes=["tuned"]).run()
    assert project.table().parity.tolist() == ["ok"]
    weights = torch.load(first_run(study) / "model.pt")
    weights["3.weight"][0] += 0.02
    torch.save(weights, first_run(study) / "model.pt")
    evaluate(study, study.cells[0], "cpu")
    aggregate(study)
    assert Evaluation.read(study.evaluations(study.cells[0])["cpu"]).scores[0].against_trainer.failed
    assert project.table().parity.tolist() == ["failed"] and "parity" in project.table().note[0]


def test_a_slowed_loader_changes_the_diagnosis(project, monkeypatch):
    work = project.write(tiny(model="resnet9", batch_size=8), modes=["baseline"]).workload()
    step = work.step(work.model(0), work.batches(0, None), [])
    assert "forward and backward" in diagnosis(measure_phases(step, work.team, 0.06))
    read = Pictures.picture
    monkeypatch.setattr(Pictures, "picture", lambda *arguments: time.sleep(0.08) or read(*arguments))
    assert "preparing batches" in diagnosis(measure_phases(step, work.team, 0.5))


@pytest.mark.alone
def test_a_busy_neighbour_is_flagged_and_a_quiet_run_is_not(project):
    project.write(tiny(epochs=10**6, batch_size=101, model="tudui"), modes=["baseline"], time_limit=1)

    def crowded():
        project.run()
        return any("other processes" in cause.phrase for cause in runs.disturbances(project.records()[0]))

    # Started by a shell that then exits, since our own children would count as part of the run.
    spin = "timeout 60 sh -c 'while :; do :; done' >/dev/null 2>&1 & echo $!"
    neighbours = [int(subprocess.check_output(spin, shell=True)) for _ in range(os.cpu_count() // 4 + 1)]
    try:
        assert crowded() and "disturbed" in project.table().note[0]
    finally:
        for neighbour in neighbours:
            os.kill(neighbour, signal.SIGTERM)
    if psutil.cpu_percent(0.5) > 10:
        pytest.skip("this machine is not quiet")

    def seconds_of_others():
        others = [each.info["cpu_times"] for each in psutil.process_iter(["cpu_times"]) if each.pid != os.getpid()]
        return sum(sum(times[:4]) for times in others if times)

    for _ in range(3):  # An alarm must be borne out by the other processes' own clocks.
        before = seconds_of_others()
        assert not crowded() or seconds_of_others() - before > 0.05


@pytest.mark.parametrize("recipe", [{}, {"schedule": "one-cycle", "label_smoothing": 0.1, "augment": "crop, flip"}])
def test_the_reports_lines_train_the_cells_model(project, recipe):
    experiment = tiny(optimizer={"name": "sgd", "momentum": 0.9}, normalize={"mean": 0.5, "std": 0.5}, **recipe)
    study = project.write(experiment, modes=["tuned"]).run()
    work = project.workload()
    yours = {"model": work.model(0), "images": work.task.train.images, "labels": work.task.train.labels}
    exec(lines_for(project.records()[0]), yours)
    torch.testing.assert_close(yours["model"].state_dict(), torch.load(first_run(study) / "model.pt"), rtol=0, atol=0)


def test_a_model_with_view_can_be_called_after_the_reports_lines(project):
    (project.folder / "net.py").write_text(TUTORIAL_MODEL)
    project.write(tiny(model="net.py:Net"), modes=["tuned"]).run()
    work, (run,) = project.workload(), project.records()
    yours = {"model": work.model(0), "images": work.task.train.images, "labels": work.task.train.labels}
    exec(lines_for(run), yours)
    assert "reshape_views" in run.plan.techniques and yours["model"](torch.rand(2, 3, 16, 16)).shape == (2, 3)
