"""The report's figures, as SVG."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib as mpl
import numpy as np
import pandas as pd

mpl.use("svg")  # Before seaborn, which would look for a display.

import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from devicebench.aggregate.intervals import Estimate
from devicebench.aggregate.metrics import Metric
from devicebench.report.blocks import Figure
from devicebench.report.words import duration, number

WIDTH_INCHES = 5.4
STYLE = {
    **sns.axes_style("whitegrid"),
    "font.size": 10,
    # The browser draws the text, in any script; and a user's '$' is no formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "devicebench",
    "legend.frameon": False,
    "grid.color": "#e6e6e6",
}


@contextmanager
def _drawing(figure: Figure, height: float) -> Iterator[Axes]:
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|.*constrained_layout not applied")
        canvas = Canvas((WIDTH_INCHES, height), layout="constrained")
        axes = canvas.subplots()
        yield axes
        handles, labels = axes.get_legend_handles_labels()
        if labels:
            if legend := axes.get_legend():
                legend.remove()
            columns = max(1, min(5, 80 // (max(map(len, labels)) + 6)))
            canvas.set_figheight(height + 0.22 * -(-len(labels) // columns))
            canvas.legend(handles, labels, loc="outside lower center", ncols=columns, fontsize=9)
        text = io.StringIO()
        canvas.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    figure.svg = text.getvalue()


def _colours(count: int) -> list[tuple[float, float, float]]:
    return list(sns.color_palette("colorblind" if count <= 10 else "husl", count))


def speedups(by_label: Mapping[str, Estimate], reference: str) -> Figure:
    figure = Figure(f"Speed-up over {reference}, with 95% intervals", "")
    labels, values = list(by_label), [estimate.value for estimate in by_label.values()]
    right = 1.5 * max(values)
    with _drawing(figure, 0.8 + 0.34 * len(labels)) as axes:
        sns.barplot(
            x=values,
            y=labels,
            hue=labels,
            palette=_colours(len(labels)),
            legend=False,
            errorbar=None,
            ax=axes,
        )
        for row, (value, low, high) in enumerate(by_label.values()):
            axes.hlines(row, low or value, high or value, color="#222", linewidth=1.4)
            axes.text(1.02 * right, row, f"{number(value)}x", va="center")
        axes.axvline(1, color="#888", linewidth=0.8)
        axes.set(xlabel="speed-up in steady training", xlim=(0, right), ylim=(len(labels) - 0.5, -0.5))
    return figure


def learning_curves(points: pd.DataFrame, along: str, metric: Metric, target: float | None) -> Figure:
    """`points` has cell, repeat, value, and the column named by `along`."""
    figure = Figure(f"Test {metric.name} against {along}, a line per run", "")
    longest = points.groupby(["cell", "repeat"]).size().max()
    with _drawing(figure, 2.9) as axes:
        sns.lineplot(
            points,
            x=along,
            y="value",
            hue="cell",
            units="repeat",
            estimator=None,
            palette=_colours(points["cell"].nunique()),
            marker="o" if longest <= 12 else None,
            markersize=4,
            linewidth=1.2,
            ax=axes,
        )
        if target is not None:
            axes.axhline(target, color="#555", linestyle="--", linewidth=1, label="target")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=pd.api.types.is_integer_dtype(points[along])))
        if metric.is_share:
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%"))
        axes.set(ylabel=f"test {metric.name}")
    return figure


def phases(shares: pd.DataFrame) -> Figure:
    """`shares` has a row per cell and a column per phase."""
    figure = Figure("Each phase's share of a step", "")
    with _drawing(figure, 0.7 + 0.34 * len(shares)) as axes:
        left = np.zeros(len(shares))
        for (phase, widths), colour in zip(shares.items(), sns.color_palette("Set2"), strict=False):
            axes.barh(shares.index, widths, left=left, label=phase, color=colour)
            left += widths.to_numpy()
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlim=(0, 1), ylim=(len(shares) - 0.5, -0.5))
        axes.grid(False)
    return figure


def confusion(counts: np.ndarray, classes: Sequence[str], cell: str) -> Figure:
    figure = Figure(f"Confusion matrix of {cell}, in percent of each true class", "")
    shares = 100 * counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    names = [name if len(name) <= 16 else f"{name[:15]}…" for name in classes] if len(classes) <= 25 else False
    with _drawing(figure, 4.4) as axes:
        sns.heatmap(
            shares,
            annot=len(classes) <= 12,
            fmt=".0f",
            annot_kws={"size": 8},
            cmap="Blues",
            vmin=0,
            vmax=100,
            cbar=False,
            xticklabels=names,
            yticklabels=names,
            rasterized=len(classes) > 25,
            ax=axes,
        )
        axes.set(xlabel="predicted", ylabel="true")
    return figure


def sweep(points: pd.DataFrame) -> Figure:
    """`points` has line, size and seconds."""
    figure = Figure("Time of a square matrix product against its size", "")
    with _drawing(figure, 3.0) as axes:
        palette = _colours(points["line"].nunique())
        sns.lineplot(points, x="size", y="seconds", hue="line", marker="o", errorbar=None, palette=palette, ax=axes)
        axes.set_xscale("log", base=2)
        axes.set(yscale="log", xlabel="matrix side", ylabel="")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:.0f}"))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: duration(seconds)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    return figure
