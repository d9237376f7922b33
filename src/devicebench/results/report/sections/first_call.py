"""The section on the probe, which times a matrix product on each device."""

from collections.abc import Callable
from itertools import combinations

import pandas as pd

from devicebench.records import Probe, Results
from devicebench.records.probe import TUTORIAL_SIDES
from devicebench.results.report import figures
from devicebench.results.report.blocks import Block, Bullets, Table
from devicebench.results.report.labels import probe_failures
from devicebench.results.report.words import BLANK, duration, number

LEAD = 1.1
"""The least lead that is worth a sentence, since each size is timed in only one process."""


def _peak_rates(probe: Probe) -> str:
    return ", ".join(f"{number(flops / 1e9)} {precision}" for precision, flops in probe.ceiling_flops.items())


ROWS: dict[str, Callable[[Probe], str]] = {
    "Creating the context": lambda probe: duration(probe.context_seconds),
    "Copying to the device": lambda probe: duration(probe.upload_seconds),
    "First call": lambda probe: duration(probe.first_call_seconds),
    "Warm call": lambda probe: duration(probe.warm_call_seconds),
    "An unsynchronised clock would claim": lambda probe: duration(probe.unsynchronised_seconds),
    "Copying back": lambda probe: duration(probe.download_seconds),
    "Norm of the product": lambda probe: f"{probe.norm:,.1f}",
    "Norm in float64, estimated": lambda probe: f"{probe.true_norm:,.1f}",
    "Relative error": lambda probe: f"{probe.relative_error:.1e}",
    "Peak rate, GFLOP/s": _peak_rates,
}


def first_call(results: Results) -> list[Block]:
    failures = Bullets(probe_failures(results.devices))
    probes = {name: device.probe for name, device in results.devices.items() if device.probe}
    if not probes:
        return [failures]
    rows = []
    for title, show in ROWS.items():
        values = [show(probe) for probe in probes.values()]
        if set(values) != {BLANK}:
            rows.append([title, *values])
    singles = [name for name in probes if results.devices[name].count == results.devices[name].nodes == 1]
    return [
        failures,
        Bullets(_smaller_products(probes)),
        Table(["", *probes], rows),
        figures.matrix_products(_points(probes)),
        Bullets([_crossing(probes, first, second) for first, second in combinations(singles, 2)]),
    ]


def _smaller_products(probes: dict[str, Probe]) -> list[str]:
    """Return a sentence for each device that could not hold the usual matrices."""
    sentences = []
    for name, probe in probes.items():
        if probe.sides != TUTORIAL_SIDES:
            rows, inner, columns = probe.sides
            sentences.append(
                f"{name} has too little memory for that, so it multiplied ({rows} x {inner}) @ ({inner} x {columns}), "
                "and its peak rate may be low."
            )
    return sentences


def _points(probes: dict[str, Probe]) -> pd.DataFrame:
    """Return the time at each size on each device and, for a GPU, also with the transfer."""
    rows = []
    for name, probe in probes.items():
        for point in probe.sweep:
            rows.append((name, point.size, point.seconds))
            if probe.hardware.gpus:
                rows.append((f"{name}, with transfer", point.size, point.seconds_with_transfer))
    return pd.DataFrame(rows, columns=["label", "size", "seconds"])


def _crossing(probes: dict[str, Probe], first: str, second: str) -> str:
    """Return a sentence that says from which size one of two devices is the faster."""
    last_common = min(len(probes[first].sweep), len(probes[second].sweep)) - 1
    fast, slow = sorted([first, second], key=lambda name: probes[name].sweep[last_common].seconds)
    sizes, ahead, ahead_with_transfer = [], [], []
    for ours, theirs in zip(probes[fast].sweep, probes[slow].sweep, strict=False):
        sizes.append(ours.size)
        ahead.append(theirs.seconds >= LEAD * ours.seconds)
        ahead_with_transfer.append(theirs.seconds_with_transfer >= LEAD * ours.seconds_with_transfer)
    text = f"{fast} {_lead(slow, sizes, ahead)}"
    if probes[fast].hardware.gpus or probes[slow].hardware.gpus:
        text += f"; with the transfer, it {_lead(slow, sizes, ahead_with_transfer)}"
    return f"{text}."


def _lead(rival: str, sizes: list[int], ahead: list[bool]) -> str:
    """Return a clause on a device's lead over its rival, given whether it is ahead at each size."""
    if all(ahead):
        return f"is ahead of {rival} at every size"
    if not ahead[-1]:
        return f"has no clear lead over {rival} at size {sizes[-1]}"
    last_behind = max(index for index, is_ahead in enumerate(ahead) if not is_ahead)
    return f"overtakes {rival} from size {sizes[last_behind + 1]}"
