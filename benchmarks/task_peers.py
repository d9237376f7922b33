"""What people would write for a task file's model and data without devicebench. It shares no code with it."""

import importlib
import sys
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from peers import indices, shuffled, timed, updater


def _load(recipe, device):
    file = Path(recipe["task"])
    sys.path.insert(0, str(file.parent))  # The compiler finds a function's globals by importing its module.
    task = vars(importlib.import_module(file.stem))
    train, _ = task["data"](**recipe["args"])
    model = task["model"](train).to(device)
    return task, train, model


def _optimizer(task, model, recipe, **more):
    if "optimizer" not in task:
        return torch.optim.AdamW(model.parameters(), recipe["optimizer"]["lr"], **more)
    groups = task["optimizer"](model).param_groups
    return torch.optim.AdamW([group | more for group in groups], **more)


def _counter(task):
    return task.get("count", lambda batch: len(batch[0]))


def _endless(epoch):
    """One stream for all turns, since shuffling a million windows is paid once an epoch."""
    while True:
        yield from epoch()


def plain(recipe, device, workers=0, compile_mode=None, autocast=False):
    task, train, model = _load(recipe, device)
    loader = shuffled(train, recipe, workers, drop_last=bool(compile_mode))
    optimizer, count = _optimizer(task, model, recipe), _counter(task)
    update = updater(task["loss"], optimizer, device, compile_mode, autocast, recipe.get("grad_clip"))

    def step(*batch):
        update(model, [tensor.to(device) for tensor in batch]).item()
        return count(batch)

    batches = _endless(lambda: loader)
    first = next(batches)
    warm_up, short = [first], len(train) % len(first[0])
    if short and not compile_mode and "epochs" in recipe:
        warm_up.append([tensor[:short] for tensor in first])
    return timed(lambda: batches, step, warm_up, compile_mode)


def expert(recipe, device, compile_mode=None, autocast=False):
    """Resident data, batches gathered by index, a fused optimizer and no host sync."""
    task, train, model = _load(recipe, device)
    optimizer, count = _optimizer(task, model, recipe, fused=True), _counter(task)
    update = updater(task["loss"], optimizer, device, compile_mode, autocast, recipe.get("grad_clip"))
    if isinstance(train, TensorDataset):
        columns = [tensor.to(device) for tensor in train.tensors]
    else:
        windows = train.tokens.to(device).unfold(0, train.context + 1, 1)
        columns = [windows[:, :-1], windows[:, 1:]]

    def step(index):
        batch = [column[index] for column in columns]
        update(model, batch)
        return count(batch)

    batches = _endless(lambda: indices(len(train), recipe["batch_size"], device, drop_last=bool(compile_mode)))
    return timed(lambda: batches, step, [next(batches)], compile_mode)
