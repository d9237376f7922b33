"""The blocks that a report is made of. Sections return them, and each template renders them in its own way."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from devicebench.results.report.words import BLANK


@dataclass
class Text:
    text: str


@dataclass
class Bullets:
    items: list[str]


@dataclass
class Table:
    columns: list[str]
    rows: list[list[str]]

    def without_blank_columns(self) -> "Table":
        kept = Table([], [[] for _ in self.rows])
        for index, heading in enumerate(self.columns):
            if all(row[index] == BLANK for row in self.rows):
                continue
            kept.columns.append(heading)
            for kept_row, row in zip(kept.rows, self.rows, strict=True):
                kept_row.append(row[index])
        return kept


@dataclass
class Code:
    text: str
    language: str


@dataclass
class Figure:
    description: str
    svg: str = ""


@dataclass
class Details:
    """Blocks that are folded away until the reader opens them."""

    title: str
    blocks: "list[Block]"


@dataclass
class Bar:
    label: str
    text: str
    length: float
    """The bar's share of the chart's width. The two ends of `span` are such shares too."""
    span: tuple[float, float] | None = None
    is_leader: bool = False


@dataclass
class Chart:
    title: str
    bars: list[Bar]


Block = Text | Bullets | Table | Code | Figure | Chart | Details


@dataclass
class ReportSection:
    title: str
    introduction: str
    is_open: bool
    parts: dict[str, list[Block]] = field(default_factory=dict)
    """The blocks by experiment, or under '' where a section is about the whole study."""


class Tone(StrEnum):
    CLEAR = auto()
    OPEN = auto()
    BAD = auto()


@dataclass
class Headline:
    """One sentence, whose lead is the decision."""

    lead: str
    rest: str
    tone: Tone

    @property
    def text(self) -> str:
        return f"{self.lead} {self.rest}".strip()


@dataclass
class Finding:
    """The answer to a question that the study asks besides training's speed."""

    topic: str
    text: str


@dataclass
class Answer:
    """The first screen of one experiment."""

    title: str
    headline: Headline
    table: Table
    """A table whose first two columns are the device and the mode, unless it lists cards."""
    hardware: dict[str, str]
    """The hardware of each device for which it is known."""
    chart: Chart | None = None
    alarms: list[str] = field(default_factory=list)
    """The warnings that stand above the headline."""
    sentences: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    lists_cards: bool = False
    """True if its table has a row for each card of a forecast."""
    figure: Figure | None = None
    forecast: "Answer | None" = None
    """The forecasts of a script that was also timed."""
