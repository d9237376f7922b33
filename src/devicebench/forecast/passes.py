"""A model's forward and backward pass at any number of rows, also with autocast and with checkpointing.

Each kernel and each moment's memory is a straight line in the rows, so two sizes give all.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from devicebench.counts import KernelLine, MemoryLine
from devicebench.forecast import libraries
from devicebench.forecast.recorder import Recorder
from devicebench.forecast.recording import Recording

LEAST_BYTES_TO_CHECKPOINT = 2**28
ROWS_THAT_ARE_TRIED = [2**power for power in range(0, 21, 2)]

TakePass = Callable[[int, bool], object]
"""A function that takes one pass with so many rows, with autocast or without."""


def passes_of(model: nn.Module, recorder: Recorder, take: TakePass, rows: int, precisions: list[str]) -> dict[str, Any]:
    """Return the values of a `Passes` record. A variant that fails is left out."""

    def each_precision() -> dict[str, Any]:
        found = {}
        for precision in precisions:
            with suppress(Exception):
                found[precision] = _lines(functools.partial(_record, model, recorder, take, precision == "amp"), rows)
        return found

    with _noting_recomputation() as recomputed:
        values: dict[str, Any] = {"rows": rows, "plain": each_precision()}
    row_bytes = [line.row_bytes for each in values["plain"].values() for line in each["memory"]]
    may_pay = rows * max(row_bytes, default=0) > LEAST_BYTES_TO_CHECKPOINT
    if may_pay and blocks_of(model) and not recomputed:
        with _checkpointing(model) as line:
            values |= {"checkpointed": each_precision(), "checkpointing_line": line}
    return values


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the layers that people checkpoint and shard: the members of the outermost lists that hold like layers."""
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    kinds = Counter(map(type, children))
    if isinstance(model, nn.ModuleList | nn.Sequential) and max(kinds.values(), default=0) > 1:
        if any(next(child.children(), None) is not None for child in children):
            return children
        return []
    return [block for child in children for block in blocks_of(child)]


def block_sizes(model: nn.Module) -> dict[str, int]:
    sizes = [
        sum(each.nbytes for each in block.parameters() if not nn.parameter.is_lazy(each)) for block in blocks_of(model)
    ]
    return {"blocks": len(sizes), "block_bytes": sum(sizes) // max(1, len(sizes))}


@contextmanager
def _noting_recomputation() -> Iterator[list[bool]]:
    recomputed = []

    def note(*_: Any) -> None:
        if torch._C._current_graph_task_id() != -1:
            recomputed.append(True)

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield recomputed


@contextmanager
def _checkpointing(model: nn.Module) -> Iterator[str]:
    """Turn checkpointing on, and yield the line by which a user does so."""
    with ExitStack() as undo:
        switch = libraries.checkpointing_switch(model)
        if switch:
            switch.turn_on()
            undo.callback(switch.turn_off)
            yield switch.line
            return
        blocks = blocks_of(model)
        for block in blocks:
            forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
            undo.enter_context(mock.patch.object(block, "forward", forward))
        yield f"checkpoint(block, x, use_reentrant=False) for each {type(blocks[0]).__name__}"


def _record(model: nn.Module, recorder: Recorder, take: TakePass, autocast: bool, rows: int) -> Recording:
    model.zero_grad()
    recording = recorder.start_recording()
    take(rows, autocast)
    recorder.note_gradients(model.parameters())
    model.zero_grad()
    recorder.start_recording()
    return recording


def _lines(record: Callable[[int], Recording], rows: int) -> dict[str, Any]:
    # A batch of one row takes other paths through PyTorch, so the line starts at two.
    first_rows = max(2, rows)
    second_rows = first_rows // 2 if first_rows >= 4 else 2 * first_rows
    record = functools.cache(record)
    with suppress(Exception):  # A model need not work at any size but its own.
        first, second = record(first_rows), record(second_rows)
        if first.lifetimes.events == second.lifetimes.events and len(first.in_order) == len(second.in_order):
            return _lines_through(first, second, first_rows, second_rows - first_rows) | {"follows_rows": True}
    own = record(rows)
    return _lines_through(own, own, rows, 1) | {"follows_rows": False}


def _lines_through(first: Recording, second: Recording, rows: int, more_rows: int) -> dict[str, Any]:
    kernels = []
    for (ours, theirs), count in Counter(zip(first.in_order, second.in_order, strict=True)).items():
        row_flops = (theirs.flops - ours.flops) / more_rows
        row_bytes = (theirs.traffic_bytes - ours.traffic_bytes) / more_rows
        fixed = ours._replace(
            flops=ours.flops - rows * row_flops,
            traffic_bytes=ours.traffic_bytes - rows * row_bytes,
            calls=count * ours.calls,
        )
        kernels.append(KernelLine(fixed, row_flops, row_bytes))
    return {"kernels": kernels, "memory": _highest(list(_memory_lines(first, second, rows, more_rows)))}


def _memory_lines(first: Recording, second: Recording, rows: int, more_rows: int) -> Iterator[MemoryLine]:
    """Yield the memory at each moment after which it falls. A gradient that has just been made is not yet added."""
    gradients = fixed = per_row = 0.0
    events = first.lifetimes.events
    for (number, is_made), (_, next_is_made) in itertools.pairwise([*events, (0, False)]):
        size = first.lifetimes.sizes[number]
        if number in first.gradients:
            if is_made:
                yield MemoryLine(gradients, fixed + size, per_row)
                gradients += size
            continue
        slope = (second.lifetimes.sizes[number] - size) / more_rows
        sign = 1 if is_made else -1
        fixed += sign * (size - rows * slope)
        per_row += sign * slope
        if is_made and not next_is_made:
            yield MemoryLine(gradients, fixed, per_row)


def _highest(lines: list[MemoryLine]) -> list[MemoryLine]:
    """Return the few moments that are the peak at some number of rows, with or without the gradients."""
    kept = set()
    for rows, share in itertools.product(ROWS_THAT_ARE_TRIED, (0, 1)):
        sizes = [share * line.gradient_bytes + line.fixed_bytes + rows * line.row_bytes for line in lines]
        kept.add(lines[sizes.index(max(sizes))])
    return sorted(kept)
