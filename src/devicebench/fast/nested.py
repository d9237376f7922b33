"""Batches as people nest them: tensors and text in tuples, lists, dicts, dataclasses and tokenizers' own mappings."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

PLAIN = {int, float, str}
WHOLE = (torch.Tensor, PackedSequence)


def mapped(change: Callable[[Any], Any], batch: Any) -> Any:
    """A batch of the same types, with every leaf changed. A list of plain values, such as tokens, is one leaf."""
    if isinstance(batch, WHOLE) or (type(batch) is list and set(map(type, batch)) <= PLAIN):
        return change(batch)
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(mapped(change, each) for each in batch)
    if isinstance(batch, tuple | list):
        return type(batch)([mapped(change, each) for each in batch])
    if isinstance(batch, Mapping):
        changed: Any = copy.copy(batch)
        for key, value in batch.items():
            changed[key] = mapped(change, value)
        return changed
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch) if field.init}
        return dataclasses.replace(batch, **mapped(change, fields))
    return change(batch)


def copied(batch: Any) -> Any:
    """For a function that may pop the labels from its batch, or scale it in place."""

    def copy_of(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.clone()
        return copy.copy(leaf) if isinstance(leaf, list | np.ndarray) else leaf

    return mapped(copy_of, batch)


def leaves(batch: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(note, batch)
    return found


def to_device(batch: Any, device: torch.device) -> Any:
    """Objects with a `to` of their own, such as graphs, move too."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=True)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return mapped(move, batch)


def to_host(outputs: Any) -> Any:
    """It returns once they have arrived."""
    return mapped(lambda leaf: leaf.cpu() if hasattr(leaf, "cpu") else leaf, outputs)


def with_leaves(example: Any, new: Iterable[Any]) -> Any:
    """A batch like the example, of these leaves."""
    given = iter(new)
    return mapped(lambda _: next(given), example)


def shapes(batch: Any) -> tuple[torch.Size, ...]:
    """Raises for a batch that a recorded step could not take, since it would freeze all that is no tensor."""
    found = leaves(batch)
    if not all(isinstance(leaf, torch.Tensor) for leaf in found):
        raise ValueError("a recorded step needs batches that hold nothing but tensors")
    return tuple(leaf.shape for leaf in found)


def are_equal(first: Any, second: Any) -> bool:
    """As far as they hold tensors, numbers and text."""

    def same(ours: Any, theirs: Any) -> bool:
        if isinstance(ours, torch.Tensor):
            alike = isinstance(theirs, torch.Tensor) and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            return alike and bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())
        return not isinstance(ours, str | bytes | int | list) or repr(ours) == repr(theirs)

    ours, theirs = leaves(first), leaves(second)
    return len(ours) == len(theirs) and all(map(same, ours, theirs))
