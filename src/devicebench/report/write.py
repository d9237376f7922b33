"""Putting the sections together, and rendering them."""

import base64
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

import jinja2
from tabulate import tabulate

from devicebench.aggregate.comparison import Comparison, comparisons
from devicebench.aggregate.metrics import ACCURACY
from devicebench.files import digest, write_whole
from devicebench.records import Results
from devicebench.report.answers import answer
from devicebench.report.blocks import Answer, Block, Bullets, Figure, Section, Table
from devicebench.report.sections import first_call, learning, parity, profile, provenance, speed, take_home
from devicebench.study.layout import PAGES, RESULTS_RECORD

Parts = Callable[[Results, list[Comparison]], dict[str, list[Block]]]


def _each(section: Callable[[Comparison], list[Block]]) -> Parts:
    return lambda _, experiments: {comparison.name: section(comparison) for comparison in experiments}


def _once(section: Callable[[Results], list[Block]]) -> Parts:
    return lambda results, _: {"": section(results)}


SECTIONS: dict[str, tuple[Parts, str]] = {
    "Speed-up": (
        _each(speed.speedup),
        "The reference's time over each cell's for the same training, with a 95% interval from the repeats. The "
        "device's part and tuning's part multiply to the whole. 'With set-up' counts warm-up and tuning too. "
        "(!) marks a doubtful cell, and a dash what was not measured or does not apply.",
    ),
    "Time to {quality}": (_each(learning.time_to_quality), "The held-out score as training goes on."),
    "Same model?": (
        _each(parity.same_model),
        "A fresh process scored each saved checkpoint; ± gives the standard deviation over the repeats. Comparisons "
        "show the largest difference in the model's outputs and, for a classifier, how many predictions changed, in "
        "the worst repeat. The check compares a checkpoint with the model that its trainer held and, on a GPU, with "
        "the CPU. 'As trained' uses the run's precision and layout.",
    ),
    "Where the time goes": (
        _each(profile.where_time_goes),
        "Time per step, from a short pass outside the timed epochs that waits for the device after each phase. "
        "The ceiling is the probe's. Peak memory is per process: reserved on a GPU, resident on a CPU.",
    ),
    "The first call": (
        _once(first_call.first_call),
        "(10000 x 1000) @ (1000 x 2000) in fp32, in a fresh process, on one GPU or process of each device.",
    ),
    "Inference": (_each(speed.inference), "From inputs on the host to outputs on the host, on one device."),
    "Cost": (_each(speed.cost), "Set-up, tuning and training, in the currency of your prices."),
    "Take it home": (_each(take_home.plans), "What tuning chose, and the same loop for your own script."),
    "Provenance": (_once(provenance.provenance), ""),
}


def report(folder: Path) -> None:
    results = Results.read(folder / RESULTS_RECORD)
    experiments = comparisons(results)
    answers = [answer(comparison) for comparison in experiments]
    quality = ACCURACY if all(each.metric.name == ACCURACY for each in experiments) else "quality"
    sections = []
    for title, (make, introduction) in SECTIONS.items():
        parts = {name: [*filter(_has_content, blocks)] for name, blocks in make(results, experiments).items()}
        if any(parts.values()):
            filled = {name: blocks for name, blocks in parts.items() if blocks}
            sections.append(Section(title.format(quality=quality), introduction, filled))

    for old in (folder / "figures").glob("*.svg"):
        old.unlink()
    environment = _environment(folder)
    html, markdown, summary = (folder / name for name in PAGES)
    for page in (html, markdown):
        template = environment.get_template(f"{page.name}.j2")
        write_whole(page, template.render(results=results, answers=answers, sections=sections))
    write_whole(summary, _summary(results, experiments, answers))


def _has_content(block: Block) -> bool:
    return bool(block.rows if isinstance(block, Table) else block.items if isinstance(block, Bullets) else block)


def _environment(folder: Path) -> jinja2.Environment:
    def saved(figure: Figure) -> str:
        name = f"figures/{digest(figure.svg)}.svg"
        write_whole(folder / name, figure.svg)
        return name

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("devicebench.report"),
        autoescape=lambda name: name == "report.html.j2",
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "kind": lambda block: type(block).__name__,
        "inline": lambda figure: "data:image/svg+xml;base64," + base64.b64encode(figure.svg.encode()).decode(),
        "saved": saved,
        "plain": _plain_markdown,
        "fence": lambda code: "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))]),
    }
    return environment


def _plain_markdown(text: str) -> str:
    """So that users' text stays text. An underscore inside a word is harmless, and common."""
    escaped = re.sub(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _summary(results: Results, experiments: list[Comparison], answers: list[Answer]) -> str:
    def wrapped(text: str) -> str:
        lines = text.splitlines()
        return "\n  ".join(
            textwrap.fill(line, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
            for line in lines
        )

    paragraphs = [*map(wrapped, results.notes)]
    for comparison, found in zip(experiments, answers, strict=True):
        table = speed.overview(comparison)
        alignment = ["left", "left", *["right"] * (len(table.columns) - 2)]
        paragraphs.append(
            f"{comparison.name}\n{tabulate(table.rows, table.columns, disable_numparse=True, colalign=alignment)}"
        )
        paragraphs.append("\n".join(map(wrapped, [found.headline, *found.sentences, *found.warnings])))
    return "\n\n".join(paragraphs) + "\n"
