"""A step on static buffers, replayed as a CUDA graph. On other devices the same buffers are used eagerly."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devicebench.fast.nested import leaves, mapped, shapes

Work = Callable[[Any], torch.Tensor]
Body = Callable[[], None]
Recorder = Callable[[Body], Body]


class Replay:
    def __init__(self, work: Work, example: Any, device: torch.device, recorder: Recorder) -> None:
        self._inputs = mapped(lambda tensor: tensor.to(device, copy=True), example)
        self._buffers = leaves(self._inputs)
        self._output = torch.zeros((), device=device)

        def body() -> None:
            self._output.copy_(work(self._inputs))

        self._run = recorder(body)

    def __call__(self, tensors: Any) -> torch.Tensor:
        for static, tensor in zip(self._buffers, leaves(tensors), strict=True):
            static.copy_(tensor, non_blocking=True)
        self._run()
        return self._output.clone()


def replays(work: Work, examples: Sequence[Any], device: torch.device) -> dict[object, Replay]:
    """By their shapes. `work` must have run on the examples before, and making the replays may run it again."""
    recorder = recorder_for(device)
    return {shapes(example): Replay(work, example, device, recorder) for example in examples}


def recorder_for(device: torch.device) -> Recorder:
    return _cuda_recorder(device) if device.type == "cuda" else lambda body: body


def _cuda_recorder(device: torch.device) -> Recorder:
    # The graphs share their memory, which is safe as nothing in it outlives a replay.
    stream, pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(body: Body) -> Body:
        with torch.cuda.device(device), warnings.catch_warnings(action="ignore"):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                _rehearse(body)
            torch.cuda.current_stream().wait_stream(stream)
            graph = torch.cuda.CUDAGraph()
            # thread_local: a thread that pins the next batches must not break the capture.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                body()
        return graph.replay

    return record


def _rehearse(body: Body) -> None:
    """A capture that fails can leave the process unable to use the GPU, so its usual causes are found first."""
    host_random = torch.get_rng_state()
    # Libraries set up their workspaces per stream, which they must not do during capture.
    body()
    body()
    if not torch.equal(host_random, torch.get_rng_state()):
        raise RuntimeError("the model draws random numbers on the CPU, which a graph would freeze")
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        body()
    finally:
        torch.cuda.set_sync_debug_mode(before)
