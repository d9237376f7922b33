"""The restart with fewer techniques of a run that is out of memory, so that whatever fits in baseline trains."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

from devicebench.config.techniques import first_to_give_way
from devicebench.devices.processes import kill_descendants
from devicebench.devices.team import own_rank
from devicebench.errors import is_out_of_memory
from devicebench.records import Plan
from devicebench.study.model import Cell, Study

TUNED_PLAN = "DEVICEBENCH_TUNED_PLAN"
"""The variable in which the plan that tuning chose outlives the restarts."""


def giving_way(train: Callable[[], None], study: Study, cell: Cell) -> None:
    """Call `train`, and if it runs out of memory start this program again without the techniques that may be why.

    The lighter plan replaces the cell's own, so that its later repeats and its timings use that too.
    """
    is_on_one_node = study.devices[cell.device].settings.nodes == 1
    if not cell.is_tuned or own_rank() is not None or not is_on_one_node:
        return train()
    path = study.layout.plan(cell.folder)
    plan = Plan.read(path)
    tuned_plan = os.environ.setdefault(TUNED_PLAN, plan.model_dump_json())
    try:
        return train()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if not plan.techniques:  # No technique was the cause, so the plan that tuning chose is put back.
            Plan.model_validate_json(tuned_plan).write(path)
            raise
    names = first_to_give_way(plan.techniques)
    plan.techniques = [name for name in plan.techniques if name not in names]
    plan.dropped |= dict.fromkeys(names, "the run ran out of memory with it")
    plan.write(path)
    print(f"Out of memory. Starting again without {', '.join(names)}.", flush=True)
    _start_again()


def _start_again() -> NoReturn:
    """Replace this process with a new one that has the same arguments.

    Only a new program is rid of the allocators' caches, the loader's workers and the techniques' global settings.
    """
    kill_descendants()
    os.execv(sys.executable, [sys.executable, "-P", *sys.argv])
