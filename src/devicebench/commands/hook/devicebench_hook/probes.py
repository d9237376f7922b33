"""The probes in torch that tell the recorder of steps, batches and signs of pauses.

They change only classes and modules, never the script's own objects, so those can still be pickled.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import get_worker_info
from torch.utils.data._utils import fetch as fetchers
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from . import log
from .loaders import fetch_in_a_worker
from .recorder import StepLogger

TORCH_FOLDER = torch.__path__[0] + os.sep
STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
"""The code that torch puts around the `step` of every optimizer class."""

recorder = StepLogger()
_captured_by_graph: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def attach() -> None:
    """Put all probes in place, and import the observer if one is named."""
    register_optimizer_step_post_hook(_after_update)
    _wrap(Optimizer, "__init__", _build_optimizer)
    _wrap(torch.autograd, "backward", _backward)
    _wrap(torch.amp.GradScaler, "step", _scaled_update)
    _wrap(torch.autograd, "grad", _backward_by_hand)
    _wrap(torch.cuda.CUDAGraph, "capture_begin", _begin_capture)
    _wrap(torch.cuda.CUDAGraph, "capture_end", _end_capture)
    _wrap(torch.cuda.CUDAGraph, "replay", _replay)
    _wrap(DataLoader, "__init__", _build_loader)
    _wrap(DataLoader, "__iter__", _start_iterator)
    _wrap(fetchers._MapDatasetFetcher, "fetch", _make_batch)
    _wrap(fetchers._IterableDatasetFetcher, "fetch", _make_batch)
    _wrap(_BaseDataLoaderIter, "__next__", _next_batch)
    _wrap(torch.nn.Module, "train", _set_mode)
    _wrap(torch.no_grad, "__enter__", _stop_gradients)
    _wrap(torch.inference_mode, "__enter__", _stop_gradients)
    _wrap(torch.autocast, "__enter__", _start_autocast)
    _wrap(torch.serialization, "_save", _save)
    atexit.register(recorder.finish)
    os.register_at_fork(after_in_child=recorder.forget_steps)
    if os.environ.get(log.OBSERVER_VARIABLE):
        recorder.observe_with(importlib.import_module(os.environ[log.OBSERVER_VARIABLE]).observer)
    log.event("attached", date=time.time(), at=recorder.clock.now())


def _wrap(owner: Any, name: str, probe: Callable[..., Any]) -> None:
    """Send calls of a function through a probe, which gets the function first. Compiled code goes without it."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def probed(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        return probe(original, *args, **kwargs)

    setattr(owner, name, probed)


@torch._disable_dynamo
def _after_update(optimizer: Optimizer, *_: Any) -> None:
    """End a step, unless this update is part of another, as when a subclass calls its parent's."""
    depth = 0
    frame: Any = sys._getframe(1)
    while frame:
        if frame.f_code is STEP_WRAPPER:
            depth += 1
        frame = frame.f_back
    if depth <= 1:
        recorder.end_update(optimizer)


def _build_optimizer(build: Any, /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    build(optimizer, *args, **kwargs)
    recorder.note_optimizer(optimizer)


def _backward(backward: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> None:
    if recorder.is_in_backward:  # Gradient checkpointing nests these calls.
        return backward(tensors, *args, **kwargs)
    recorder.is_in_backward = True
    try:
        backward(tensors, *args, **kwargs)
    finally:
        recorder.is_in_backward = False
    recorder.end_backward(tensors)


def _backward_by_hand(grad: Any, /, *args: Any, **kwargs: Any) -> Any:
    recorder.note_gradients()
    return grad(*args, **kwargs)


def _scaled_update(step: Any, /, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Count a step even when the scaler skips its update for an overflow."""
    before = recorder.updates
    result = step(scaler, optimizer, *args, **kwargs)
    if recorder.updates == before:
        recorder.end_update(optimizer)
    return result


def _begin_capture(begin: Any, /, graph: Any, *args: Any, **kwargs: Any) -> None:
    begin(graph, *args, **kwargs)
    recorder.signs.add("compile")
    recorder.captured = _captured_by_graph[graph] = []


def _end_capture(end: Any, graph: Any) -> None:
    recorder.captured = None
    end(graph)


def _replay(replay: Any, graph: Any) -> None:
    """Tell the recorder of the passes and updates that the graph holds, as their Python does not run again."""
    replay(graph)
    for optimizer in _captured_by_graph.get(graph, []):
        if optimizer is None:
            recorder.end_backward([])
        else:
            recorder.end_update(optimizer)


def _build_loader(build: Any, /, loader: DataLoader, *args: Any, **kwargs: Any) -> None:
    build(loader, *args, **kwargs)
    recorder.loading.note_loader(loader)


def _start_iterator(start: Any, loader: DataLoader) -> Any:
    if recorder.loading.is_loading:  # A dataset may read from a loader of its own.
        return start(loader)
    return recorder.loading.start_pass(start, loader)


def _next_batch(fetch: Any, iterator: Any) -> Any:
    if recorder.loading.is_loading:
        return fetch(iterator)
    return recorder.loading.next_batch(fetch, iterator)


def _make_batch(fetch: Any, fetcher: Any, indices: Any) -> Any:
    is_in_a_worker = get_worker_info() is not None
    if is_in_a_worker:
        fetch = functools.partial(fetch_in_a_worker, fetch)
    if not recorder.observer:
        return fetch(fetcher, indices)
    with recorder.observer.making_a_batch(fetcher.dataset, is_in_a_worker):
        return fetch(fetcher, indices)


def _set_mode(train: Any, module: torch.nn.Module, mode: bool = True) -> Any:
    if mode:
        recorder.loading.is_without_gradients = False
    elif sys._getframe(2).f_code is not train.__code__:  # A module passes the call on to each of its children.
        recorder.note_scoring("eval")
    return train(module, mode)


def _stop_gradients(enter: Any, context: Any) -> Any:
    """Note the place outside torch that turns gradients off, with a `with` statement or a decorator."""
    frame = sys._getframe(2)
    if frame.f_code.co_name == "decorate_context" and frame.f_back:
        frame = frame.f_back
    file = frame.f_code.co_filename
    if not file.startswith(TORCH_FOLDER) and not recorder.loading.is_loading:
        recorder.note_scoring(f"no_grad {file.rpartition(os.sep)[2]}:{frame.f_lineno}")
    return enter(context)


def _start_autocast(enter: Any, context: Any) -> Any:
    if context._enabled and torch.is_grad_enabled():
        recorder.autocast_dtypes[context.device] = context.fast_dtype
    return enter(context)


def _save(save: Any, /, *args: Any, **kwargs: Any) -> Any:
    recorder.signs.add("save")
    return save(*args, **kwargs)
