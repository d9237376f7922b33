"""A step on static buffers, replayed as a CUDA graph. On other devices the same buffers are used eagerly."""

import warnings
from collections.abc import Callable, Sequence

import torch

Work = Callable[[Sequence[torch.Tensor]], torch.Tensor]


class Replay:
    """`work` must have run before on tensors of these shapes. Making a Replay may run it again."""

    def __init__(self, work: Work, example: Sequence[torch.Tensor], device: torch.device) -> None:
        self._inputs = [tensor.to(device, copy=True) for tensor in example]
        self._output = torch.zeros((), device=device)

        def body() -> None:
            self._output.copy_(work(self._inputs))

        self._run = _capture(body, device) if device.type == "cuda" else body

    def __call__(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        for static, tensor in zip(self._inputs, tensors, strict=True):
            static.copy_(tensor, non_blocking=True)
        self._run()
        return self._output.clone()


def _capture(body: Callable[[], None], device: torch.device) -> Callable[[], None]:
    with torch.cuda.device(device), warnings.catch_warnings(action="ignore"):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # Libraries set up their workspaces per stream, which they must not do during capture.
            body()
            body()
            # A capture that fails can leave the process unable to use the GPU. Its usual cause,
            # a host sync in the model, is found here first, where raising is harmless.
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                body()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # thread_local: a thread that pins the next batches must not break the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            body()
    return graph.replay
