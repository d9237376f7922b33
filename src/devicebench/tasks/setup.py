"""The timed set-up that makes a cell ready for its first step."""

import gc
import importlib
import time
from contextlib import suppress
from typing import NamedTuple

from torch import nn

from devicebench.config.techniques import NotApplicable
from devicebench.devices.processes import freeze_imports
from devicebench.devices.runtime import open_device
from devicebench.devices.team import Team, own_rank
from devicebench.fast import TrainStep
from devicebench.fast.source import BatchSource
from devicebench.fast.stopwatch import Stopwatch
from devicebench.records import Plan
from devicebench.study.model import Cell, Study
from devicebench.tasks.workload import Workload


class Ready(NamedTuple):
    """A cell that is ready for its first step."""

    work: Workload
    model: nn.Module
    step: TrainStep | None
    """The training step, or None if the experiment only evaluates."""
    plan: Plan | None
    seconds: float
    """The time that set-up took."""


def import_what_steps_would() -> None:
    """Import the compiler, as every optimizer does on first use. Imports are no part of set-up or tuning time."""
    importlib.import_module("torch._dynamo")
    freeze_imports()  # Freeing a step would otherwise scan all that was imported.


def set_up(study: Study, cell: Cell, seed: int, *, only_to_time: bool = False) -> Ready:
    """Open the cell's device, build its model, batches and step, and time that.

    The model is as a plain script would have it before its first step, unless it is built `only_to_time`.
    """
    device = study.devices[cell.device].settings
    plan = None
    if cell.is_tuned:
        plan = Plan.read(study.layout.plan(cell.folder))
    import_what_steps_would()
    started = time.perf_counter()
    team = Team.join(device, open_device(device, own_rank() or 0))
    opening_seconds = team.clock() - started
    work = Workload.of(study, cell.experiment, team)
    stopwatch = Stopwatch(work.device)
    if not work.steps:
        model = work.model(seed)
        with stopwatch.running():
            model.to(work.device)
        return Ready(work, model, None, plan, opening_seconds + stopwatch.seconds)

    techniques: list[str] = []
    batch_techniques = None  # None asks for the batches of `baseline`.
    if plan:
        techniques = plan.techniques
        batch_techniques = plan.techniques
    with work.task.running("training"):
        with stopwatch.running():
            batches = work.batches(seed, batch_techniques)
        if not only_to_time and not work.check.has_outside_state:
            _warm_up_another_model(work, batches, techniques, stopwatch)
        model = work.model(seed)
        with stopwatch.running():
            step = work.step(model, batches, techniques, scheduled=not only_to_time)
            if only_to_time:
                _warm_up(step)
    return Ready(work, model, step, plan, opening_seconds + stopwatch.seconds)


def _warm_up_another_model(work: Workload, batches: BatchSource, techniques: list[str], stopwatch: Stopwatch) -> None:
    """Warm up on a throwaway model, since libraries choose and compile their kernels in the first steps.

    No CUDA graph is captured, since a graph is of use only to its own model.
    """
    model = work.model(seed=0)
    with stopwatch.running():
        _warm_up(work.step(model, batches, [name for name in techniques if name != "cuda_graph"]))
    del model
    gc.collect()


def _warm_up(step: TrainStep) -> None:
    """Take the step's warm-up. If a technique proves not to apply, the step goes on without it."""
    with suppress(NotApplicable):
        step.warm_up()
