"""Two layers that are quicker on a CPU in each other's form: a convolution as a product, and a product as one."""

import itertools
from typing import Any

import torch
from torch import nn
from torch.nn import functional

LEAST_WEIGHTS = 128 * 128
"""The size of the smallest linear layer that repays the start of a convolution."""
MOST_PIXELS = 4
"""The size of the largest image, and of the largest result, for which the kernel is spread out into a matrix."""


def suits_a_convolution(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Return whether a linear layer with this input and weight is worth running as a convolution."""
    is_ordinary = type(x) is torch.Tensor and x.layout == torch.strided and not x.is_nested and x.numel() > 0
    is_full_precision = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_ordinary and is_full_precision and x.is_cpu and weight.numel() >= LEAST_WEIGHTS


def linear_as_convolution(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Return what `functional.linear` does, from a 1 x 1 convolution of an image whose pixels are the rows.

    PyTorch gives products to MKL, which leaves AVX-512 unused on AMD's CPUs, and convolutions to oneDNN, which uses it.
    """
    image = x.contiguous().view(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    # Dilation changes nothing for a kernel of one pixel, but without it a single thread would be sent back to MKL.
    result = functional.conv2d(image, weight[:, :, None, None], bias, dilation=2)
    return result.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(weight)).contiguous()


def taps_of(conv: nn.Conv2d, height: int, width: int) -> torch.Tensor | None:
    """Return which of the kernel's positions joins each pixel of the result to each pixel of the image.

    The table's sides are the result's height and width, and the image's pixels. There is none unless the image is so
    small that every window holds all of it, and some of each window is padding.
    """
    if conv.groups != 1 or conv.dilation != (1, 1) or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return None
    tall, wide = conv.kernel_size
    if height * width > MOST_PIXELS or height * width >= tall * wide:
        return None
    down = _positions_in_windows(height, tall, conv.stride[0], conv.padding[0])
    across = _positions_in_windows(width, wide, conv.stride[1], conv.padding[1])
    if not down or not across or len(down) * len(across) > MOST_PIXELS:
        return None
    taps = [
        [row * wide + column for row, column in itertools.product(rows, columns)]
        for rows, columns in itertools.product(down, across)
    ]
    return torch.tensor(taps, device=conv.weight.device).view(len(down), len(across), -1)


def _positions_in_windows(size: int, kernel: int, stride: int, padding: int) -> list[range]:
    """Return where the image's side lies in each window along it, or nothing unless all windows hold all of it."""
    starts = range(-padding, size + padding - kernel + 1, stride)
    if all(start <= 0 and size <= start + kernel for start in starts):
        return [range(-start, size - start) for start in starts]
    return []


def convolution_as_product(x: torch.Tensor, weight: torch.Tensor, bias: Any, taps: torch.Tensor) -> torch.Tensor:
    """Return the convolution that `taps` describes, without the arithmetic on its padding.

    The kernel is read in the order in which it is stored, so that its gradient needs no transposing.
    """
    height, width, pixels = taps.shape
    outputs, inputs = weight.shape[:2]
    layout = torch.contiguous_format
    if _is_channels_last(x) or _is_channels_last(weight):  # Dropout's masks follow the layout of the result.
        layout = torch.channels_last
    if weight.is_contiguous():
        matrix = weight.flatten(2).index_select(2, taps.flatten()).view(outputs, inputs, -1, pixels).transpose(1, 2)
    else:
        matrix = weight.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, taps.flatten())
        x = x.permute(0, 2, 3, 1)
    if bias is not None:
        bias = bias.repeat_interleave(height * width)
    result = functional.linear(x.flatten(1), matrix.reshape(-1, inputs * pixels), bias)
    return result.view(len(x), outputs, height, width).contiguous(memory_format=layout)


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()
