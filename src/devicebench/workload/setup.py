"""Making a cell ready for its first step, and timing that."""

import gc
import importlib
import time
from typing import NamedTuple

from torch import nn

from devicebench.devices.runtime import open_device
from devicebench.devices.team import Team, own_rank
from devicebench.fast import TrainStep
from devicebench.records import Plan
from devicebench.study.model import Cell, Study
from devicebench.workload.workload import Workload


class Ready(NamedTuple):
    work: Workload
    model: nn.Module
    step: TrainStep | None
    """None if the experiment only evaluates."""
    plan: Plan | None
    seconds: float


def import_what_steps_would() -> None:
    """Imports are no part of set-up or tuning, and every optimizer imports the compiler when it is first used."""
    importlib.import_module("torch._dynamo")
    if not gc.get_freeze_count():  # Or freeing a step would scan all that was imported.
        gc.freeze()


def set_up(study: Study, cell: Cell, seed: int) -> Ready:
    device = study.devices[cell.device].settings
    plan = Plan.read(study.layout.plan(cell.folder)) if cell.is_tuned else None
    import_what_steps_would()
    started = time.perf_counter()
    team = Team.join(device, open_device(device, own_rank() or 0))
    opening_seconds = team.clock() - started
    work = Workload.of(study, cell.experiment, team)
    model, step = work.model(seed), None
    started = team.clock()
    if work.steps:
        techniques = plan.techniques if plan else None
        with work.task.running("training"):
            step = work.step(model, work.batches(seed, techniques), techniques or [])
    model.to(work.device)
    return Ready(work, model, step, plan, opening_seconds + team.clock() - started)
