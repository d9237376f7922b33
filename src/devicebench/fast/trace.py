"""Forward and backward as one trace: in a small model, Python and autograd cost more than the arithmetic."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from devicebench.fast.nested import leaves, with_leaves
from devicebench.techniques import StepsAside

aten = torch.ops.aten


class Trace:
    """Calling it gives the loss and sets the gradients. Making it runs the passes once."""

    def __init__(
        self, loss_of: Callable[[Any], torch.Tensor], example: Any, parameters: Sequence[torch.Tensor]
    ) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx  # It imports the compiler, which takes a second.

        self._parameters: list[torch.Tensor] = []

        def passes(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            loss = loss_of(with_leaves(example, tensors))
            gradients: list[torch.Tensor] = []
            for parameter, gradient in zip(
                parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True
            ):
                if gradient is None:
                    continue
                # As autograd would leave it: with the parameter's strides, and in memory of its own.
                shared = any(gradient.data_ptr() == other.data_ptr() for other in gradients)
                if shared or gradient.stride() != parameter.stride():
                    gradient = torch.empty_like(parameter).copy_(gradient)
                self._parameters.append(parameter)
                gradients.append(gradient)
            return loss, *gradients

        graph = make_fx(passes)(*leaves(example))
        _refuse_varying_shapes(graph)
        with warnings.catch_warnings(
            action="ignore"
        ):  # TorchScript is deprecated, but its successors compile for minutes.
            self._script = torch.jit.script(_in_torchscripts_terms(graph))

    def __call__(self, tensors: Any) -> torch.Tensor:
        # TorchScript's optimiser would only spend the first steps on fusing for GPUs.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            loss, *gradients = self._script.forward(*leaves(tensors))
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return loss


def _in_torchscripts_terms(graph: fx.GraphModule) -> fx.GraphModule:
    """It takes plain arguments, picks overloads itself, and names devices by text."""
    graph.graph.set_codegen(fx.graph.CodeGen())
    for node in list(graph.graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):  # Only autograd needed them.
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
        elif node.op == "call_function":
            node.target = getattr(node.target, "overloadpacket", node.target)
            node.kwargs = {key: str(value) if key == "device" else value for key, value in node.kwargs.items()}
    graph.recompile()
    return graph


def _refuse_varying_shapes(graph: fx.GraphModule) -> None:
    """The trace holds the sizes that it saw."""
    for node in graph.graph.nodes:
        varies = torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
        if node.target is aten.index.Tensor:
            varies = any(index and index.meta["val"].dtype in (torch.bool, torch.uint8) for index in node.args[1])
        if varies:
            raise StepsAside(f"the size of what {node.target} gives depends on the data")
