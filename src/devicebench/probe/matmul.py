"""The tutorials' matrix product, timed rightly; a sweep over sizes; and the device's ceiling."""

import statistics
import time

import torch
from torch.nn import functional

from devicebench.config.settings import Device
from devicebench.devices.clock import clock, median_seconds, seconds_of
from devicebench.devices.runtime import Opened, open_device
from devicebench.errors import UserError
from devicebench.fast.forward import HALF_TYPES
from devicebench.records import Probe, SweepPoint

ROWS, INNER, COLUMNS = 10_000, 1_000, 2_000
TOLERANCE = 1e-4
WARM_CALLS, WARM_SECONDS = 3, 0.5
"""Fewer calls are made once they have taken this long together, as on a small CPU."""
SWEEP = [16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192]
SLOWEST_SWEEP_SECONDS = 0.05
"""A size that takes longer is the last."""


def probe(spec: Device) -> Probe:
    """Must be the first thing that a process does on the device."""
    generator = torch.Generator().manual_seed(0)
    left, right = (
        torch.randn(ROWS, INNER, generator=generator),
        torch.randn(INNER, COLUMNS, generator=generator),
    )
    started = time.perf_counter()
    opened = open_device(spec.single)
    device, on_gpu = opened.device, opened.is_accelerator
    ready = clock(device)
    a, b = left.to(device), right.to(device)
    uploaded = clock(device)
    product = a @ b
    multiplied = clock(device)
    on_host = product.cpu()
    downloaded = clock(device)

    warm: list[float] = []
    unsynchronised = []
    while len(warm) < WARM_CALLS and sum(warm) < WARM_SECONDS:
        before = clock(device)
        a @ b
        unsynchronised.append(time.perf_counter() - before)  # The tutorials' mistake, on purpose.
        warm.append(clock(device) - before)
    norm, true_norm, error = compare_with_float64(on_host, left, right)
    if not error <= TOLERANCE:
        raise UserError(
            f"device '{spec.name}' multiplies wrongly: the product is {error:.1e} off the float64 one. "
            "Check the hardware, and that TF32 is not forced on for matrix products."
        )
    sweep = _sweep(device)
    matmul_flops = max(2 * ROWS * INNER * COLUMNS / min(warm), *(2 * point.size**3 / point.seconds for point in sweep))
    ceiling = {"fp32": max(matmul_flops, _convolution_flops(opened, torch.float32))}
    if half := opened.half_precision():
        ceiling[half] = _convolution_flops(opened, HALF_TYPES[half])
    return Probe(
        hardware=opened.hardware,
        context_seconds=ready - started if on_gpu else None,
        upload_seconds=uploaded - ready if on_gpu else None,
        download_seconds=downloaded - multiplied if on_gpu else None,
        first_call_seconds=multiplied - uploaded,
        warm_call_seconds=statistics.median(warm),
        unsynchronised_seconds=statistics.median(unsynchronised),
        norm=norm,
        true_norm=true_norm,
        relative_error=error,
        sweep=sweep,
        ceiling_flops=ceiling,
    )


def compare_with_float64(product: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> tuple[float, float, float]:
    """The product's norm, the true norm and the relative error. Summed in fp32, a norm is itself 0.1% off."""
    squares = torch.zeros(3, dtype=torch.float64)
    for rows, found in zip(left.split(1000), product.split(1000), strict=True):
        true = rows.double() @ right.double()
        squares += torch.stack([part.square().sum() for part in (found.double(), true, found - true)])
    norm, true_norm, error = squares.sqrt().tolist()
    return norm, true_norm, error / true_norm


def _sweep(device: torch.device) -> list[SweepPoint]:
    points: list[SweepPoint] = []
    for size in SWEEP:
        points.append(_sweep_point(size, device))
        if points[-1].seconds > SLOWEST_SWEEP_SECONDS:
            break
    return points


def _sweep_point(size: int, device: torch.device) -> SweepPoint:
    left, right = torch.randn(2, size, size)
    a, b = left.to(device), right.to(device)
    seconds = moved = median_seconds(lambda: a @ b, device, 0.03)
    if device.type != "cpu":
        moved = median_seconds(lambda: (left.to(device) @ right.to(device)).cpu(), device, 0.03)
    return SweepPoint(size=size, seconds=seconds, seconds_with_transfer=moved)


def _convolution_flops(opened: Opened, dtype: torch.dtype) -> float:
    """A wide convolution can beat matmul: on CPUs by its library, on GPUs by TF32, which is on by default."""
    device, count, channels, side = opened.device, (256 if opened.is_accelerator else 8), 256, 28
    images = torch.randn(count, channels, side, side).to(device, dtype, memory_format=torch.channels_last)
    weight = torch.randn(channels, channels, 3, 3).to(device, dtype, memory_format=torch.channels_last)
    seconds = min(seconds_of(lambda: functional.conv2d(images, weight), device) for _ in range(6))
    return 2 * count * (side - 2) ** 2 * weight.numel() / seconds
