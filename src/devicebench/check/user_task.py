"""What only a task file can get wrong, and what its data is like."""

import inspect

from torch import nn

from devicebench.check.passes import Example, inspect_passes
from devicebench.config.optimizer import Optimizer
from devicebench.errors import UserError
from devicebench.fast.nested import are_equal, shapes
from devicebench.records import ModelCheck
from devicebench.workload.task import spread_over
from devicebench.workload.user_task import UserTask

SAMPLED_ROWS = 32


def check_user_task(task: UserTask, model: nn.Module, example: Example) -> ModelCheck:
    rows = spread_over(task.info.train_count, SAMPLED_ROWS).tolist()
    with task.running("reading the training set"):
        singles, again = ([task.train[0, [row]][0] for row in rows] for _ in range(2))
    found = inspect_passes(task, model, example)
    try:
        found.fixed_shapes = len({shapes(batch) for batch in singles}) == 1
    except ValueError:  # They hold text.
        found.fixed_shapes = False
    if are_equal(singles, again):
        found.data_signature = task.signature()
    else:
        found.cautions.append(
            "The dataset's random numbers cannot be seeded, so cells do not see the same items. Draw from the "
            "global generators of torch, NumPy or random, and make no generator of your own for each item."
        )
    if task.train.collate_draws:
        found.notes.append("collate() draws random numbers, so its batches depend on how a batch is split over ranks.")
    if found.random_in_evaluation:
        found.notes.append(
            "The model draws random numbers in evaluation, so kinds of device cannot be compared exactly."
        )
    if "optimizer" in task.file.functions and task.experiment.optimizer != Optimizer():
        found.cautions.append("The study's optimizer is not used, as the task file has its own. Remove one of them.")
    found.task_functions = {name: list(function.keywords) for name, function in task.file.functions.items()}
    if "train" in inspect.signature(task.file.functions["model"]).parameters:
        found.task_functions["model"].append("train")
    return found


def try_collating(task: UserTask) -> None:
    rows = spread_over(task.info.train_count, SAMPLED_ROWS).tolist()
    with task.running("making a batch"):
        try:
            task.train[0, rows]
        except RuntimeError as error:
            if "collate" in task.file.functions:
                raise
            raise UserError(
                f"the items cannot be stacked ({error}). Add a `def collate(items):` that pads them."
            ) from None
