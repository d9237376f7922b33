"""A convolution as a product of spectra, which takes less arithmetic where channels are many and images small.

Every stage is a real matrix product, so autograd and the BLAS do all the work. A complex number travels as three
planes (real, imaginary, and their sum), which makes a complex product three real ones.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

CHUNK = 64
"""The number of images that are transformed together. A layer's gain is judged at this size."""
MOST_WORK = 0.4
"""The largest share of the direct convolution's multiplications that pays. Thin products run at about half its rate."""
MOST_BYTES = 32 * 2**20
"""The largest size of one chunk's spectra. Beyond it the stages wait for memory."""
MOST_PIXELS = 128 * 128
"""The size of the largest image that is considered. For a larger one, even making the transforms would be a waste."""
MOST_KEPT_BYTES = 128 * 2**20
"""The largest size of the spectra that all layers together keep for the backward pass."""


class Transforms(NamedTuple):
    """The matrices that take one layer's images and kernels to their spectra, and the product back to images."""

    rows: torch.Tensor
    columns: torch.Tensor
    kernel: torch.Tensor
    columns_back: torch.Tensor
    rows_back: torch.Tensor


class FourierConvolutions:
    """A runner of one model's convolutions: as products of spectra where that pays, and otherwise directly."""

    def __init__(self) -> None:
        self._chosen: dict[Hashable, Transforms | None] = {}
        """The transforms for each layer and geometry. None stands for the direct convolution."""
        self._room_bytes = MOST_KEPT_BYTES

    @property
    def is_used(self) -> bool:
        """Return whether any convolution has run as a product of spectra."""
        return any(self._chosen.values())

    def convolve(self, conv: nn.Conv2d, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        """Return the layer's output, as `Conv2d._conv_forward` does."""
        is_full_precision = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type)
        if x.ndim == 4 and len(x) and is_full_precision and weight.shape[2:] == conv.kernel_size:
            key = geometry_of(conv, x)
            if key not in self._chosen:
                self._chosen[key] = self._choose(conv, x)
            transforms = self._chosen[key]
            if transforms:
                return convolved(x, weight, bias, transforms)
        return nn.Conv2d._conv_forward(conv, x, weight, bias)

    def _choose(self, conv: nn.Conv2d, x: torch.Tensor) -> Transforms | None:
        """Return the transforms for this layer and size of input, or None if the direct convolution is better."""
        count, _, height, width = x.shape
        if height * width > MOST_PIXELS:
            return None
        transforms = transforms_for(conv, height, width)
        if not transforms or not _saves_work(conv, transforms):
            return None
        needed_bytes = _kept_bytes(conv, transforms, count)
        if needed_bytes > self._room_bytes:
            return None
        self._room_bytes -= needed_bytes
        return Transforms(*(matrix.to(x) for matrix in transforms))


def geometry_of(conv: nn.Conv2d, x: torch.Tensor) -> Hashable:
    """Return all that decides which pixels a layer joins. A model may change it between two calls."""
    return conv, x.shape[2:], repr((conv.kernel_size, conv.stride, conv.padding, conv.dilation))


def convolved(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, transforms: Transforms) -> torch.Tensor:
    """Return the convolution for which the transforms were made, in the layout of `x`."""
    layout = torch.channels_last
    if x.is_contiguous():
        layout = torch.contiguous_format
    weight = weight.permute(2, 3, 1, 0)  # Height, width, input channels, output channels.
    flat_weight = weight.reshape(-1, weight[0, 0].numel())
    kernels = (transforms.kernel @ flat_weight).view(-1, *weight.shape[2:])

    chunks = x.chunk(math.ceil(len(x) / CHUNK))
    outputs = [_convolved_chunk(chunk, kernels, transforms, layout) for chunk in chunks]
    y = outputs[0]
    if len(outputs) > 1:
        y = torch.cat(outputs)
    if bias is not None:
        y = y.add_(bias[:, None, None])
    return y


def _convolved_chunk(
    x: torch.Tensor, kernels: torch.Tensor, transforms: Transforms, layout: torch.memory_format
) -> torch.Tensor:
    """Transform the images' rows and columns, multiply by the kernels' spectra, and transform back."""
    count, channels, height, width = x.shape
    rows, columns, _, columns_back, rows_back = transforms
    frequencies = len(rows) // 2
    outputs = kernels.shape[2]
    x = rows @ x.permute(2, 3, 0, 1).reshape(height, -1)
    x = columns.expand(frequencies, -1, -1).bmm(x.view(frequencies, 2 * width, -1))
    x = x.view(-1, count, channels).bmm(kernels)
    x = columns_back.expand(frequencies, -1, -1).bmm(x.view(frequencies, -1, count * outputs))
    x = rows_back @ x.view(2 * frequencies, -1)
    return x.view(len(rows_back), -1, count, outputs).permute(2, 3, 0, 1).clone(memory_format=layout)


def _ordinary_padding(conv: nn.Conv2d) -> tuple[int, int] | None:
    """Return the padding above and left of the image, or None unless the layer is an ordinary convolution.

    An ordinary one is dense, has stride 1, and pads opposite edges alike, with fewer zeros than its kernel is long.
    """
    if conv.stride != (1, 1) or conv.dilation != (1, 1) or conv.groups != 1 or conv.padding_mode != "zeros":
        return None
    tall, wide = conv.kernel_size
    if conv.padding == "valid":
        return 0, 0
    if isinstance(conv.padding, str):  # It is "same", which pads one edge more if the kernel's length is even.
        if tall % 2 == 0 or wide % 2 == 0:
            return None
        return tall // 2, wide // 2
    top, left = conv.padding
    if top >= tall or left >= wide:
        return None
    return top, left


def transforms_for(conv: nn.Conv2d, height: int, width: int) -> Transforms | None:
    """Return a layer's transforms for images of this size, or None unless it is an ordinary convolution."""
    padding = _ordinary_padding(conv)
    if padding is None:
        return None
    top, left = padding
    tall, wide = conv.kernel_size

    # The transform is circular, so one margin of zeros serves both edges. Real images need only half the frequencies.
    down, across = height + top, width + left
    half = down // 2 + 1
    rows = _waves(half, down, range(0, -height, -1))
    columns = _waves(across, across, range(0, -width, -1))
    kernel = torch.kron(_waves(half, down, range(-top, tall - top)), _waves(across, across, range(-left, wide - left)))
    from_planes = torch.tensor([[1 - 1j], [-1 - 1j], [1j]], dtype=torch.complex128)
    columns_back = torch.kron(_waves(across, across, range(width + 2 * left - wide + 1)), from_planes) / across
    mirrored = torch.where(2 * torch.arange(half) % down == 0, 1, 2)[:, None]
    rows_back = _waves(half, down, range(height + 2 * top - tall + 1)) * mirrored / down
    return Transforms(
        rows=_planes(rows, 2),
        columns=_planes(torch.cat([columns, 1j * columns], 1), 3),
        kernel=_planes(kernel, 3),
        columns_back=torch.cat([columns_back.real.T, columns_back.imag.T]),
        rows_back=_planes(rows_back.conj(), 2).T.contiguous(),
    )


def _saves_work(conv: nn.Conv2d, transforms: Transforms) -> bool:
    """Return whether spectra save enough multiplications in a training step, and are small enough.

    This is only a count. A trial decides whether the step is truly faster.
    """
    rows, columns, kernel, columns_back, rows_back = transforms
    inputs, outputs = conv.in_channels, conv.out_channels
    frequencies = len(rows) // 2
    width = columns.shape[1] // 2
    out_width = len(columns_back) // 2
    there = inputs * (rows.numel() * width + frequencies * columns.numel())
    back = outputs * (rows_back.numel() * out_width + frequencies * columns_back.numel())
    work = 2 * (there + back + kernel.numel() * inputs * outputs / CHUNK) + 3 * len(kernel) * inputs * outputs
    direct = 3 * len(rows_back) * out_width * conv.weight.numel()
    size = len(kernel) * (CHUNK * (inputs + outputs) + inputs * outputs) * conv.weight.element_size()
    return work <= MOST_WORK * direct and size <= MOST_BYTES


def _kept_bytes(conv: nn.Conv2d, transforms: Transforms, batch_size: int) -> int:
    """Return the size of the spectra that the layer keeps for the backward pass."""
    return len(transforms.kernel) * conv.in_channels * (batch_size + conv.out_channels) * conv.weight.element_size()


def _waves(frequencies: int, period: int, positions: range) -> torch.Tensor:
    """Return a Fourier matrix, with a row for each frequency and a column for each position."""
    turns = torch.outer(torch.arange(frequencies), torch.tensor(positions)).double() / period
    return torch.exp(2j * math.pi * turns)


def _planes(matrix: torch.Tensor, count: int) -> torch.Tensor:
    """Replace each complex row by `count` real ones: its real part, its imaginary part and, as a third, their sum."""
    planes = [matrix.real, matrix.imag, matrix.real + matrix.imag]
    return torch.stack(planes[:count], 1).flatten(0, 1)
