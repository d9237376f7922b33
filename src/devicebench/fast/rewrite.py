"""Faster forms of a forward pass that compute the same values from the very same parameters."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from devicebench.fast import fourier
from devicebench.fast.randomness import random_state_kept
from devicebench.techniques import StepsAside

VECTOR_WIDTH = 8
RELUS = {nn.ReLU, functional.relu, torch.relu, "relu"}
MAX_POOLS = {nn.MaxPool2d, functional.max_pool2d, torch.max_pool2d}
PER_CHANNEL = RELUS | MAX_POOLS | {nn.AvgPool2d, functional.avg_pool2d, nn.Tanh, torch.tanh, nn.Sigmoid, torch.sigmoid}


class ViewsAsReshapes(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = torch.Tensor.reshape
        return func(*args, **(kwargs or {}))


class PaddedConv(nn.Module):
    """A convolution that ignores `extra_in` more input channels, and gives `extra_out` more, all zero."""

    def __init__(self, conv: nn.Conv2d, extra_in: int, extra_out: int) -> None:
        super().__init__()
        self.conv, self.extra_in, self.extra_out = conv, extra_in, extra_out

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight, bias = (
            functional.pad(self.conv.weight, (0, 0, 0, 0, 0, self.extra_in, 0, self.extra_out)),
            self.conv.bias,
        )
        if bias is not None and self.extra_out:
            bias = functional.pad(bias, (0, self.extra_out))
        return self.conv._conv_forward(x, weight, bias)


class Tracer(fx.Tracer):
    """A trace would silently leave out `with torch.no_grad()` and `with torch.autocast(...)`."""

    def __init__(self) -> None:
        super().__init__()
        self._outside = self._contexts()

    @staticmethod
    def _contexts() -> list[bool]:
        return [torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ["cpu", "cuda"])]

    def create_node(self, *arguments: Any, **keywords: Any) -> fx.Node:
        if self._contexts() != self._outside:
            raise StepsAside("tracing would lose the no_grad or autocast in the model's forward")
        return super().create_node(*arguments, **keywords)


def rewritten(model: nn.Module, names: list[str], images: torch.Tensor) -> nn.Module:
    """The model as traced in its present mode, training or not, with the named rewrites for images like these."""
    backward_hooks = any(module._backward_hooks or module._backward_pre_hooks for module in model.modules())
    if backward_hooks or model._forward_hooks or model._forward_pre_hooks:
        raise StepsAside("tracing would lose the model's hooks")
    before = torch.get_rng_state()
    traced = fx.GraphModule(model, Tracer().trace(model))
    if not torch.equal(before, torch.get_rng_state()):
        torch.set_rng_state(before)
        raise StepsAside("tracing would freeze random numbers that the model draws")
    for name in names:
        if not REWRITES[name](traced, images):
            raise StepsAside(f"the model has no layers that {name} applies to")
    traced.recompile()
    # A loss may use the model's own methods and attributes, which a trace lacks. The copy shares all of its tensors.
    faster = copy.copy(model)
    faster.forward = traced.forward
    return faster


def _operation(traced: fx.GraphModule, node: fx.Node) -> object:
    """A node's module class, function or method name; None for a module with hooks, which must be left alone."""
    if node.op == "call_module":
        module = traced.get_submodule(str(node.target))
        return None if module._forward_hooks or module._forward_pre_hooks else type(module)
    return node.target if node.op in ("call_function", "call_method") else None


def _conv_at(traced: fx.GraphModule, node: fx.Node) -> nn.Conv2d | None:
    module = traced.get_submodule(str(node.target)) if _operation(traced, node) is nn.Conv2d else None
    return module if isinstance(module, nn.Conv2d) and module.groups == 1 else None


def _replace(traced: fx.GraphModule, node: fx.Node, module: nn.Module) -> None:
    """For this call alone: the layer that it named may have other callers."""
    node.target = f"rewritten_{node.name}"
    traced.add_submodule(node.target, module)


def _only_user(node: fx.Node) -> fx.Node | None:
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].args[:1] == (node,) and len(users[0].all_input_nodes) == 1 else None


def _pool_first(traced: fx.GraphModule, images: torch.Tensor) -> bool:
    """The largest of rectified values is the rectified largest value."""
    changed = False
    nodes: list[fx.Node] = list(traced.graph.nodes)
    for relu in nodes:
        pool = _only_user(relu)
        if not (pool and _operation(traced, relu) in RELUS and _operation(traced, pool) in MAX_POOLS):
            continue
        (source,) = relu.all_input_nodes
        if len(source.users) == 1:  # No other reader may depend on a ReLU that works in place.
            pool.replace_all_uses_with(relu)
            pool.replace_input_with(relu, source)
            relu.replace_input_with(source, pool)
            pool.append(relu)
            changed = True
    return changed


def _fourier_conv(traced: fx.GraphModule, images: torch.Tensor) -> bool:
    """A layer's gain depends on the size of its input, which a pass through a copy of the model shows."""
    rehearsal = fx.Interpreter(copy.deepcopy(traced), garbage_collect_values=False)
    with torch.no_grad(), random_state_kept(images.device):
        rehearsal.run(images[:2])
    values = dict(zip(traced.graph.nodes, rehearsal.env.values(), strict=True))
    room = fourier.MOST_KEPT_BYTES
    for node, output in values.items():
        if (conv := _conv_at(traced, node)) and output.ndim == 4:
            transforms = fourier.transforms_for(conv, *values[node.all_input_nodes[0]].shape[2:])
            if not (transforms and fourier.pays(conv, transforms)):
                continue
            if (kept := fourier.kept_bytes(conv, transforms, len(images))) <= room:
                layout = torch.contiguous_format if output.is_contiguous() else torch.channels_last
                _replace(traced, node, fourier.FourierConv(conv, transforms, layout))
                room -= kept
    return room < fourier.MOST_KEPT_BYTES


def _pad_channels(traced: fx.GraphModule, images: torch.Tensor) -> bool:
    """Widen what flows from one convolution, through per-channel layers only, into another."""
    extra_in: dict[fx.Node, int] = {}
    extra_out: dict[fx.Node, int] = {}
    for node in traced.graph.nodes:
        if (conv := _conv_at(traced, node)) and (extra := -conv.out_channels % VECTOR_WIDTH):
            reader = _only_user(node)
            while reader and _operation(traced, reader) in PER_CHANNEL:
                reader = _only_user(reader)
            if reader and _conv_at(traced, reader):
                extra_out[node] = extra_in[reader] = extra
    for node in extra_out | extra_in:
        conv = _conv_at(traced, node)
        assert conv
        _replace(traced, node, PaddedConv(conv, extra_in.get(node, 0), extra_out.get(node, 0)))
    return bool(extra_out)


REWRITES: dict[str, Callable[[fx.GraphModule, torch.Tensor], bool]] = {
    "pool_first": _pool_first,
    "fourier_conv": _fourier_conv,
    "pad_channels": _pad_channels,
}
