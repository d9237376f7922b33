"""One run, from an empty or interrupted folder to its record."""

import importlib
import io
import math
import time
from pathlib import Path

import numpy as np

from devicebench.devices.runtime import open_device, versions
from devicebench.devices.team import Team, die_with_launcher, launch, own_rank
from devicebench.fast import TrainStep, learning_rates
from devicebench.fast.randomness import seed_everything
from devicebench.files import locked, write_whole
from devicebench.models.weights import plain_weights, save_whole
from devicebench.records import Epoch, Plan, Run
from devicebench.study.layout import RUN_OUTPUTS, RUN_RECORD, WEIGHTS, WITNESS
from devicebench.study.model import Cell, Study
from devicebench.study.packages import used_versions
from devicebench.train import journal
from devicebench.train.loop import run_epoch
from devicebench.train.phases import measure_phases
from devicebench.workload.predict import loss_and_accuracy
from devicebench.workload.workload import Workload


def train(study: Study, cell: Cell, repeat: int) -> None:
    folder = study.layout.run(cell.folder, repeat)
    device = study.devices[cell.device].settings
    if own_rank() is not None:
        die_with_launcher()
        _train(study, cell, repeat, folder)
        return
    with locked(folder / ".lock", str(folder)) as waited:
        if waited and all((folder / name).exists() for name in RUN_OUTPUTS):
            return  # A trainer that outlived an earlier Snakemake has finished this run.
        if device.parallel == "ddp":
            launch(device)
        else:
            _train(study, cell, repeat, folder)


def _train(study: Study, cell: Cell, repeat: int, folder: Path) -> None:
    device, seed = study.devices[cell.device].settings, study.seed + repeat
    plan = Plan.read(study.layout.plan(cell.folder)) if cell.is_tuned else None
    techniques = plan.techniques if plan else []
    # Both import the compiler, and imports are no part of set-up.
    if device.parallel == "ddp" or "compile" in techniques:
        importlib.import_module("torch._dynamo")

    started = time.perf_counter()
    team = Team.join(device, open_device(device, own_rank() or 0))
    opening_seconds = team.clock() - started
    work = Workload.of(study, cell.experiment, team)
    model = work.model(seed)
    started = team.clock()
    step = (
        work.step(model, work.batches(seed, techniques if plan else None), techniques)
        if work.experiment.epochs
        else None
    )
    model.to(work.device)
    run = Run(
        **cell.model_dump(exclude={"evaluations"}),
        repeat=repeat,
        seed=seed,
        status="ok",
        settings={
            "experiment": work.experiment.model_dump(mode="json"),
            "device": device.model_dump(mode="json"),
        },
        hardware=team.opened.hardware,
        versions=versions(work.device) | used_versions(study.experiments[cell.experiment]),
        image=study.image.label if study.image else None,
        dataset=work.data.info,
        model=work.check,
        plan=plan,
        setup_seconds=opening_seconds + team.clock() - started,
        epochs=[],
    )
    if step:
        run = _train_epochs(work, step, run, folder, device.time_limit or math.inf)
    if team.leads:
        save_whole(plain_weights(model), folder / WEIGHTS)
        witness = io.BytesIO()
        np.save(witness, work.predictor(model, techniques).witness(work.data.test.images).numpy())
        write_whole(folder / WITNESS, witness.getvalue())
    team.meet()
    if step:
        last = run.epochs[-1]
        run.phase_seconds = measure_phases(step, team, last.seconds / math.ceil(last.rows / work.experiment.batch_size))
    if team.leads:
        run.write(folder / RUN_RECORD)
        (folder / journal.RESUME).unlink(missing_ok=True)
    team.leave()


def _train_epochs(work: Workload, step: TrainStep, run: Run, folder: Path, time_limit: float) -> Run:
    team, recipe = work.team, work.experiment

    def say(text: str) -> None:
        if team.leads:
            print(f"{run.experiment} on {run.device}, {run.mode}, repeat {run.repeat}: {text}", flush=True)

    if earlier := journal.interrupted(folder, run):
        run, state = earlier
        step.restore(state)
        run.resumed_after.append(len(run.epochs))
        say(f"resuming after epoch {len(run.epochs)}")
    team.meet()
    if team.leads:
        journal.clear(folder, resuming=bool(earlier))
    rates = learning_rates(
        recipe.schedule.name, recipe.optimizer.lr, recipe.epochs, len(step.batches), **recipe.schedule.options
    )
    for number in range(len(run.epochs), recipe.epochs):
        seconds_left = time_limit - sum(epoch.seconds for epoch in run.epochs)
        if team.leaders(seconds_left <= 0 or not all(epoch.complete for epoch in run.epochs)):
            break
        # Seeded anew each epoch, dropout needs no saved state to resume exactly.
        seed_everything(int(np.random.SeedSequence([run.seed, number, team.rank]).generate_state(1)[0]))
        epoch = run_epoch(step, number, rates, team, seconds_left, say)
        epoch.items, epoch.share = epoch.rows, epoch.rows / run.dataset.train_count
        run.epochs.append(epoch)
        run.peak_memory_bytes = max(run.peak_memory_bytes or 0, team.opened.peak_memory_bytes())
        if team.leads:
            if epoch.complete:
                logits = work.predictor(step.model, step.techniques).logits(work.data.test.images)
                epoch.test_loss, epoch.test_accuracy = loss_and_accuracy(logits, work.data.test.labels)
            journal.note_epoch(folder, run, step, keep_all=recipe.checkpoints == "all")
        say(_progress(epoch, recipe.epochs))
        team.meet()
    if sum(epoch.complete for epoch in run.epochs) < recipe.epochs:
        run.status = "timed"
    return run


def _progress(epoch: Epoch, epochs: int) -> str:
    start = f"epoch {epoch.epoch}/{epochs}, {epoch.seconds:.2f} s, loss {epoch.train_loss:.3f}"
    if epoch.test_accuracy is None:
        return f"{start}, stopped by time_limit after {epoch.rows:,} images"
    return f"{start}, test accuracy {epoch.test_accuracy:.1%}"
