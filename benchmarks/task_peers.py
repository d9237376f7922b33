"""What people would write for a task file's model and data without devicebench. It shares no code with it."""

import runpy

import torch
from torch.utils.data import DataLoader, TensorDataset

from peers import timed


def _load(recipe, device):
    task = runpy.run_path(recipe["task"])
    train, _ = task["data"](**recipe["args"])
    model = task["model"](train).to(device)
    return task, train, model


def _optimizer(task, model, recipe, **more):
    if "optimizer" not in task:
        return torch.optim.AdamW(model.parameters(), recipe["optimizer"]["lr"], **more)
    groups = task["optimizer"](model).param_groups
    return torch.optim.AdamW([group | more for group in groups], **more)


def _step(task, model, optimizer, recipe, loss_of):
    def step(*batch):
        loss = loss_of(model, batch)
        optimizer.zero_grad()
        loss.backward()
        if "grad_clip" in recipe:
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe["grad_clip"])
        optimizer.step()
        return loss

    return step, task.get("count", lambda batch: len(batch[0]))


def plain(recipe, device, workers=0, compiled=False):
    task, train, model = _load(recipe, device)
    loader = DataLoader(train, recipe["batch_size"], shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    loss_of = torch.compile(task["loss"], dynamic=False) if compiled else task["loss"]
    update, count = _step(task, model, _optimizer(task, model, recipe), recipe, loss_of)

    def step(*batch):
        update(*(tensor.to(device) for tensor in batch)).item()
        return count(batch)

    def endless():
        while True:
            yield from loader

    batches = endless()  # One for all turns, since shuffling a million windows is paid once an epoch.
    first = next(batches)
    short = len(train) % len(first[0]) or len(first[0])
    return timed(lambda: batches, step, [first, [tensor[:short] for tensor in first]][: 1 + ("epochs" in recipe)])


def expert(recipe, device):
    """Resident data, batches gathered by index, a fused optimizer and no host sync."""
    task, train, model = _load(recipe, device)
    update, count = _step(task, model, _optimizer(task, model, recipe, fused=True), recipe, task["loss"])
    if isinstance(train, TensorDataset):
        columns = [tensor.to(device) for tensor in train.tensors]
    else:
        windows = train.tokens.to(device).unfold(0, train.context + 1, 1)
        columns = [windows[:, :-1], windows[:, 1:]]

    def step(index):
        batch = [column[index] for column in columns]
        update(*batch)
        return count(batch)

    def endless():
        while True:
            order = torch.randperm(len(train), device=device)
            yield from (
                (order[start : start + recipe["batch_size"]],) for start in range(0, len(train), recipe["batch_size"])
            )

    batches = endless()
    return timed(lambda: batches, step, [next(batches)])
