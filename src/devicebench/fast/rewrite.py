"""Faster forms of PyTorch's own layers, which compute the same values from the very same parameters.

The model's own `forward` methods and hooks all keep running. Only `nn.Sequential`'s loop and the arithmetic of
convolutions and linear layers are replaced, and only while a `Rewrites` is entered.
"""

from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from devicebench.config.techniques import NotApplicable
from devicebench.fast.fourier import FourierConvolutions, geometry_of
from devicebench.fast.products import convolution_as_product, linear_as_convolution, suits_a_convolution, taps_of

REWRITES = ("small_conv", "pool_first", "fourier_conv", "pad_channels", "linear_as_conv")
VECTOR_WIDTH = 8
"""The multiple to which `pad_channels` rounds up a count of channels."""
PER_CHANNEL = (nn.ReLU, nn.MaxPool2d, nn.AvgPool2d, nn.Tanh, nn.Sigmoid)
"""The layers that treat each channel by itself, and so take any number of them."""


class ViewsAsReshapes(TorchFunctionMode):
    """A context in which `Tensor.view` acts as `reshape`, and so also takes a tensor in another memory layout."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = torch.Tensor.reshape
        return func(*args, **(kwargs or {}))


class Rewrites:
    """A context in which the model runs with those of the techniques that are rewrites."""

    def __init__(self, model: nn.Module, techniques: Collection[str]) -> None:
        self._names = {name for name in REWRITES if name in techniques}
        self._used: set[str] = set()
        self._fourier = FourierConvolutions()
        self._taps: dict[Hashable, torch.Tensor | None] = {}
        self._replacements: list[tuple[nn.Module, str, Callable[..., Any]]] = []
        modules: list[Any] = list(model.modules())
        rewrites_sequences = "pool_first" in self._names or "pad_channels" in self._names
        rewrites_convolutions = "small_conv" in self._names or "fourier_conv" in self._names
        for module in modules:
            if rewrites_sequences and keeps_method(module, nn.Sequential, "forward"):
                self._replacements.append((module, "forward", partial(self._run_sequence, module)))
            if rewrites_convolutions and keeps_method(module, nn.Conv2d, "_conv_forward"):
                self._replacements.append((module, "_conv_forward", partial(self._convolve, module)))
            if "linear_as_conv" in self._names and keeps_method(module, nn.Linear, "forward"):
                self._replacements.append((module, "forward", partial(self._run_linear, module)))

    def __enter__(self) -> None:
        for module, name, replacement in self._replacements:
            vars(module)[name] = replacement

    def __exit__(self, *_: object) -> None:
        for module, name, _replacement in self._replacements:
            del vars(module)[name]

    def refuse_unused(self) -> None:
        """Raise for a rewrite that has found no layers in the passes so far."""
        unused = self._names - self._used
        if self._fourier.is_used:
            unused.discard("fourier_conv")
        if unused:
            raise NotApplicable(f"the model has no layers that {min(unused)} applies to")

    def _convolve(self, conv: nn.Conv2d, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        """Return what `Conv2d._conv_forward` does."""
        if "small_conv" in self._names and x.ndim == 4 and weight.shape[2:] == conv.kernel_size:
            key = geometry_of(conv, x)
            if key not in self._taps:
                self._taps[key] = taps_of(conv, *x.shape[2:])
            taps = self._taps[key]
            if taps is not None:
                self._used.add("small_conv")
                return convolution_as_product(x, weight, bias, taps)
        if "fourier_conv" in self._names:
            return self._fourier.convolve(conv, x, weight, bias)
        return nn.Conv2d._conv_forward(conv, x, weight, bias)

    def _run_linear(self, layer: nn.Linear, input: torch.Tensor) -> torch.Tensor:
        """Return what `Linear.forward` does. The weight is read once, since a parametrization computes it anew."""
        weight = layer.weight
        if not suits_a_convolution(input, weight):
            return functional.linear(input, weight, layer.bias)
        self._used.add("linear_as_conv")
        return linear_as_convolution(input, weight, layer.bias)

    def _run_sequence(self, sequence: nn.Sequential, input: Any) -> Any:
        """Run a Sequential's layers in their rewritten order and form.

        The layers are looked at in every pass, since a hook may be added at any time.
        """
        layers: list[Any] = list(sequence)
        kinds = [stock_kind(layer) for layer in layers]
        if "pool_first" in self._names and _move_pools_first(layers, kinds):
            self._used.add("pool_first")
        if "pad_channels" in self._names and _pad_channels(layers, kinds):
            self._used.add("pad_channels")
        x = input
        for layer in layers:
            x = layer(x)
        return x


def keeps_method(module: nn.Module, kind: type, name: str) -> bool:
    """Return whether a module is of this class, and neither a subclass nor the module itself replaces the method."""
    if not isinstance(module, kind):
        return False
    return getattr(type(module), name) is getattr(kind, name) and name not in vars(module)


def stock_kind(layer: nn.Module) -> type | None:
    """Return the layer's class, or None if any code of the user's would see it run."""
    everywhere = nn.modules.module
    is_watched = (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )
    if is_watched or "forward" in vars(layer):
        return None
    return type(layer)


def _move_pools_first(layers: list[Any], kinds: list[type | None]) -> bool:
    """Swap each ReLU with a max-pool that follows it, in both lists, and return whether any pair was swapped.

    The result is the same, since the largest of rectified values is the rectified largest value.
    """
    is_changed = False
    for first in range(len(layers) - 1):
        second = first + 1
        if (kinds[first], kinds[second]) != (nn.ReLU, nn.MaxPool2d) or layers[second].return_indices:
            continue
        # Someone else may read what a ReLU changes in place, unless the layer before has just made it.
        has_own_input = first > 0 and kinds[first - 1] in (nn.Conv2d, nn.BatchNorm2d)
        if has_own_input or not layers[first].inplace:
            layers[first], layers[second] = layers[second], layers[first]
            kinds[first], kinds[second] = kinds[second], kinds[first]
            is_changed = True
    return is_changed


def _pad_channels(layers: list[Any], kinds: list[type | None]) -> bool:
    """Replace convolutions in `layers` by ones with more channels, and return whether any was replaced.

    Channels are added to what flows from one convolution, through per-channel layers only, into another.
    """
    extra_in: dict[int, int] = {}
    extra_out: dict[int, int] = {}
    writer = None  # The position of the convolution whose channels reach the present layer.
    for position, (layer, kind) in enumerate(zip(layers, kinds, strict=True)):
        if kind is nn.Conv2d and layer.groups == 1:
            if writer is not None:
                missing = -layers[writer].out_channels % VECTOR_WIDTH
                if missing:
                    extra_out[writer] = missing
                    extra_in[position] = missing
            writer = position
        elif kind not in PER_CHANNEL:
            writer = None
    for position in extra_in | extra_out:
        layers[position] = partial(_padded, layers[position], extra_in.get(position, 0), extra_out.get(position, 0))
    return bool(extra_out)


def _padded(conv: nn.Conv2d, extra_in: int, extra_out: int, x: torch.Tensor) -> torch.Tensor:
    """Convolve while ignoring `extra_in` more input channels, and giving `extra_out` more, all zero."""
    weight = functional.pad(conv.weight, (0, 0, 0, 0, 0, extra_in, 0, extra_out))
    bias = conv.bias
    if bias is not None and extra_out:
        bias = functional.pad(bias, (0, extra_out))
    return conv._conv_forward(x, weight, bias)
