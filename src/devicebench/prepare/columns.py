"""Finding a table's header, and its columns of files and of classes."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from devicebench.config.dataset import Dataset
from devicebench.data.names import is_image, readable, some, split_of, words
from devicebench.data.tables import Row, heads, rows
from devicebench.errors import UserError

FILE_HEADING = re.compile(r"(?:image|img|file|photo|picture)?(?:file)?(?:name|path|id)?")
# The surer ones first.
LABEL_HEADINGS = [
    re.compile(r"(?:label|class|target)s?(?:id|name)?"),
    re.compile(r"(?:category|diagnosis|dx|breed|species|digit|y)(?:id|name)?|标签|类别"),
]
SPLIT_HEADING = re.compile(r"split|set|dataset|subset|usage|partition|phase")


def is_headed(heading: str, pattern: re.Pattern[str]) -> bool:
    return bool(words(heading) and pattern.fullmatch("".join(words(heading))))


def named_column(path: Path, key: str, typed: str, header: list[str], width: int) -> int:
    for names, wanted in [(header, typed), ([name.casefold() for name in header], typed.casefold())]:
        if names.count(wanted) == 1:
            return names.index(wanted)
    if typed.isdecimal() and 1 <= int(typed) <= width:
        return int(typed) - 1
    raise UserError(f"{key}: {path} has no single column '{typed}'. {_choices(header, width)}")


def label_column(path: Path, header: list[str], width: int, candidates: list[int], options: Dataset) -> int:
    if options.label_column:
        return named_column(path, "label_column", options.label_column, header, width)
    for pattern in LABEL_HEADINGS:
        if headed := [column for column in candidates if header and is_headed(header[column], pattern)]:
            candidates = headed
            break
    if len(candidates) != 1:
        raise UserError(
            f"{path}: cannot tell which column holds the classes. Set label_column. {_choices(header, width)}"
        )
    return candidates[0]


def checked_label(path: Path, line: int, cell: str) -> str:
    if "\ufffd" in cell:
        raise UserError(f"{path}, line {line}: '{cell}' is not UTF-8 text. Save the file as CSV UTF-8.")
    if "\n" in cell or "\r" in cell:
        raise UserError(f"{path}, line {line}: a cell runs over several lines. Close its quotation marks.")
    return readable(cell).replace("\xa0", " ").rstrip("\0")


def _choices(header: list[str], width: int) -> str:
    return (
        f"Its columns are {some(header, 20)}." if header else f"It has no header, so give a number from 1 to {width}."
    )


@dataclass(frozen=True)
class LabelTable:
    path: Path
    delimiter: str
    header: list[str]
    first_line: int
    width: int
    file: int
    label: int
    split: int | None

    def heading(self, column: int) -> str:
        return f"'{self.header[column]}'" if self.header else str(column + 1)

    def entries(self) -> Iterator[tuple[int, str, str, str | None]]:
        """Each row's line, file, class and split."""
        for line, cells in rows(self.path, self.delimiter):
            if line < self.first_line or cells == self.header:
                continue
            if any(cells[self.width :]):
                raise UserError(
                    f"{self.path}, line {line}: it has {len(cells)} cells, and the first row {self.width}. "
                    f"Put quotation marks around a cell that holds {self.delimiter!r}."
                )
            cells += [""] * (self.width - len(cells))
            file, label = (checked_label(self.path, line, cells[column]) for column in (self.file, self.label))
            split = None if self.split is None else split_of(cells[self.split])
            yield line, file, label, split


def understand(path: Path, exists: Callable[[str], bool], options: Dataset, classes: Collection[str]) -> LabelTable:
    """`exists` tells whether a cell names an image. `classes` are those that the training split has shown."""
    readings = {delimiter: _naming(head, exists) for delimiter, head in heads(path).items()}
    delimiter = max(readings, key=lambda each: max(map(len, readings[each].values()), default=0), default=",")
    naming = readings.get(delimiter)
    if not naming:
        raise UserError(
            f"{path}: none of its first rows names one of the images beside a class. It must be a CSV file with a "
            "column of file names and one of classes. Check the dataset's path and labels."
        )
    head = heads(path)[delimiter]
    header, body = _split_header(head, naming)
    width = len(header or body[0][1])
    file = _file_column(path, header, width, naming, options)

    def values(column: int) -> set[str]:
        return {cells[column] for _, cells in body if column < len(cells) and cells[column]}

    # A column without a heading is the index that pandas writes.
    others = [column for column in range(width) if column != file and values(column) and (not header or header[column])]
    splits = [column for column in others if all(map(split_of, values(column)))]
    if header:
        splits = [column for column in others if is_headed(header[column], SPLIT_HEADING)] or splits
        splits = [column for column in splits if any(map(split_of, values(column)))]
    candidates = [column for column in others if column not in splits] or others
    if classes:
        candidates = [column for column in candidates if not values(column).isdisjoint(classes)] or candidates
    # A column that is headed as the classes counts even if it is empty, so that no other stands in for it.
    headed = [column for column, name in enumerate(header) if is_headed(name, LABEL_HEADINGS[0]) and not values(column)]
    label = label_column(path, header, width, candidates + headed, options)
    split = next((column for column in splits if column != label), None)
    return LabelTable(path, delimiter, header, body[0][0], width, file, label, split)


def _naming(head: list[Row], exists: Callable[[str], bool]) -> dict[int, dict[str, int]]:
    """By column, the cells that name an image, each with its first line."""
    found: dict[int, dict[str, int]] = {}
    for line, cells in head:
        for column, cell in enumerate(cells):
            if len(cells) > 1 and cell and exists(cell):
                found.setdefault(column, {}).setdefault(cell, line)
    return found


def _split_header(head: list[Row], naming: dict[int, dict[str, int]]) -> tuple[list[str], list[Row]]:
    """The header lies above the first row that names an image, below any title, and above rows of lost images."""
    column = max(naming, key=lambda each: len(naming[each]))
    first = min(naming[column].values())
    above = [
        (line, cells) for line, cells in head if line < first and sum(map(bool, cells)) > 1 and len(cells) > column
    ]
    known = [row for row in above if any(is_headed(cell, each) for cell in row[1] for each in LABEL_HEADINGS)]
    wordy = [row for row in above if not is_image(row[1][column]) and not re.search(r"\d", row[1][column])]
    if headers := [row for row in wordy if row in known] or wordy:
        line, header = headers[-1]
        return header, [row for row in head if row[0] > line]
    return [], [row for row in head if row[0] >= first or (row in above and is_image(row[1][column]))]


def _file_column(path: Path, header: list[str], width: int, naming: dict[int, dict[str, int]], options: Dataset) -> int:
    if options.file_column:
        return named_column(path, "file_column", options.file_column, header, width)

    def evidence(column: int) -> tuple[bool, bool, int]:
        """Row numbers and numbered classes can be mistaken for images that are named by numbers."""
        headed = column < len(header) and is_headed(header[column], FILE_HEADING)
        return any(map(is_image, naming[column])), headed, len(naming[column])

    best, *others = sorted(naming, key=evidence, reverse=True)
    if best >= width or (others and evidence(others[0]) == evidence(best) and naming[others[0]] != naming[best]):
        raise UserError(
            f"{path}: cannot tell which column names the images. Set file_column. {_choices(header, width)}"
        )
    return best
