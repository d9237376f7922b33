"""The probe of a device: the tutorials' matrix product timed rightly, a sweep over sizes, and its peak rate."""

import statistics
import time

import torch
from torch.nn import functional

from devicebench.config.settings import Device
from devicebench.devices import memory
from devicebench.devices.clock import median_seconds, seconds_of
from devicebench.devices.runtime import Runtime, open_device, without_tf32
from devicebench.errors import UserError
from devicebench.fast.forward import HALF_TYPES
from devicebench.fast.stopwatch import clock
from devicebench.records import Probe, SweepPoint
from devicebench.records.probe import TUTORIAL_SIDES

TOLERANCE = 1e-4
CHECK_VECTORS, CHECK_ROWS = 32, 256
WARM_CALLS, WARM_SECONDS = 3, 0.5
"""The most warm calls, and the time after which no more are made, as on a small CPU."""
SWEEP = [16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192]
SLOWEST_SECONDS = 0.05
"""The time at which a series of growing products or convolutions ends."""
CHANNELS, SIDE = 256, 28
FEWEST_IMAGES, MOST_IMAGES = 8, 256
"""The batch sizes of a convolution that keep a CPU busy, and a large GPU."""
WORKSPACE_BYTES = 16 * 2**20
LEAST_ROOM_BYTES = 4 * 2**20


def probe(spec: Device) -> Probe:
    """Measure the device within its memory. This must be the first thing that the process does on it."""
    started = time.perf_counter()
    runtime = open_device(spec.single)
    context_seconds = clock(runtime.device) - started
    # Half of the memory is left for the allocator's rounding and the libraries' own buffers.
    room = (runtime.free_memory_bytes() - WORKSPACE_BYTES) // 2
    if room < LEAST_ROOM_BYTES:
        raise UserError(
            f"device '{spec.name}' has no memory left to be probed. Raise its memory_limit, or end what else uses it."
        )
    with memory.limited(memory.resident_limit(spec)):
        with without_tf32():  # NVIDIA's images turn it on for matrix products.
            found = _first_call(runtime, _sides_within(room))
            found.sweep = _sweep(runtime.device, room)
        rates = [2 * point.size**3 / point.seconds for point in found.sweep]
        rates.append(_convolution_flops(runtime, torch.float32, room))
        found.ceiling_flops["fp32"] = max(found.ceiling_flops["fp32"], *rates)
        half = runtime.half_precision()
        if half:
            found.ceiling_flops[half] = _convolution_flops(runtime, HALF_TYPES[half], room)
    if not found.relative_error <= TOLERANCE:
        raise UserError(
            f"device '{spec.name}' multiplies wrongly: the product is {found.relative_error:.1e} off the float64 one. "
            "Check the hardware, and that TF32 is not forced on for matrix products."
        )
    if runtime.is_accelerator:
        found.context_seconds = context_seconds
    return found


def _sides_within(room: int) -> tuple[int, int, int]:
    """Return the tutorials' sides, halved until both factors and two products fit."""
    rows, inner, columns = TUTORIAL_SIDES
    while 4 * (rows * inner + inner * columns + 2 * rows * columns) > room:
        rows, inner, columns = rows // 2, inner // 2, columns // 2
    return rows, inner, columns


def _first_call(runtime: Runtime, sides: tuple[int, int, int]) -> Probe:
    """Time the tutorials' product, cold and warm and with its transfers, and check its result."""
    rows, inner, columns = sides
    generator = torch.Generator().manual_seed(0)
    left = torch.randn(rows, inner, generator=generator)
    right = torch.randn(inner, columns, generator=generator)
    device = runtime.device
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
    upload_seconds = download_seconds = None
    if runtime.is_accelerator:
        upload_seconds = uploaded - ready
        download_seconds = downloaded - multiplied
    return Probe(
        hardware=runtime.hardware,
        sides=sides,
        context_seconds=None,
        upload_seconds=upload_seconds,
        download_seconds=download_seconds,
        first_call_seconds=multiplied - uploaded,
        warm_call_seconds=statistics.median(warm),
        unsynchronised_seconds=statistics.median(unsynchronised),
        norm=norm,
        true_norm=true_norm,
        relative_error=error,
        sweep=[],
        ceiling_flops={"fp32": 2 * rows * inner * columns / min(warm)},
    )


def compare_with_float64(product: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> tuple[float, float, float]:
    """Return the product's norm, the true norm and the relative error. Summed in fp32, a norm is itself 0.1% off.

    As in Freivalds' check, both sides are multiplied by a few random vectors. Every entry counts, and the whole product
    need not be made again.
    """
    vectors = torch.randn(right.shape[1], CHECK_VECTORS, dtype=torch.float64, generator=torch.Generator())
    right_vectors = right.double() @ vectors
    squares = torch.zeros(4, dtype=torch.float64)
    for rows, found_rows in zip(left.split(CHECK_ROWS), product.split(CHECK_ROWS), strict=True):
        whole = found_rows.double()
        found, true = whole @ vectors, rows.double() @ right_vectors
        squares += torch.stack([part.square().sum() for part in (whole, found, true, found - true)])
    norm, found_size, true_size, error = squares.sqrt().unbind()
    return float(norm), float(norm * true_size / found_size), float(error / true_size)


def _sweep(device: torch.device, room: int) -> list[SweepPoint]:
    """Time square products of growing size, until the next would be slow or would not fit in `room` bytes."""
    points: list[SweepPoint] = []
    for size in SWEEP:
        if 5 * 4 * size**2 > room:  # Two factors, the two that are moved, and a product.
            break
        points.append(_sweep_point(size, device))
        if 2**3 * points[-1].seconds > SLOWEST_SECONDS:
            break
    return points


def _sweep_point(size: int, device: torch.device) -> SweepPoint:
    """Time a square product, without and with moving its factors to the device and its result back."""
    left, right = torch.randn(2, size, size)
    a, b = left.to(device), right.to(device)
    seconds = moved = median_seconds(lambda: a @ b, device, 0.03)
    if device.type != "cpu":
        moved = median_seconds(lambda: (left.to(device) @ right.to(device)).cpu(), device, 0.03)
    return SweepPoint(size=size, seconds=seconds, seconds_with_transfer=moved)


def _convolution_flops(runtime: Runtime, dtype: torch.dtype, room: int) -> float:
    """Return the FLOP/s of a wide convolution.

    That can beat a matrix product: on CPUs by its library, and on GPUs by TF32, which is on by default.
    """
    most = MOST_IMAGES if runtime.is_accelerator else FEWEST_IMAGES
    most = max(1, min(most, room // (3 * 4 * CHANNELS * SIDE**2)))  # The input, the output and a workspace.
    count = min(FEWEST_IMAGES, most)
    seconds = _convolution_seconds(runtime.device, dtype, count)
    while count < most and seconds < SLOWEST_SECONDS:
        count = min(2 * count, most)
        seconds = _convolution_seconds(runtime.device, dtype, count)
    return 2 * count * (SIDE - 2) ** 2 * CHANNELS**2 * 3**2 / seconds


def _convolution_seconds(device: torch.device, dtype: torch.dtype, count: int) -> float:
    """Return the best of a few times for a convolution of so many images."""
    images = torch.randn(count, CHANNELS, SIDE, SIDE).to(device, dtype, memory_format=torch.channels_last)
    weight = torch.randn(CHANNELS, CHANNELS, 3, 3).to(device, dtype, memory_format=torch.channels_last)
    return min(seconds_of(lambda: functional.conv2d(images, weight), device) for _ in range(6))
