"""What a report is made of. Sections give these, and each template renders them its own way."""

from dataclasses import dataclass, field

from devicebench.report.words import BLANK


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
        kept = [index for index in range(len(self.columns)) if any(row[index] != BLANK for row in self.rows)]
        return Table([self.columns[index] for index in kept], [[row[index] for index in kept] for row in self.rows])


@dataclass
class Code:
    text: str
    language: str


@dataclass
class Figure:
    description: str
    svg: str


@dataclass
class Details:
    """Folded away until the reader asks."""

    title: str
    blocks: "list[Block]"


Block = Text | Bullets | Table | Code | Figure | Details


@dataclass
class Section:
    title: str
    introduction: str
    parts: dict[str, list[Block]] = field(default_factory=dict)
    """By experiment, or under '' where a section is about the whole study."""


@dataclass
class Answer:
    experiment: str
    headline: str
    sentences: list[str]
    warnings: list[str]
