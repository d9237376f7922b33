"""Text tables as spreadsheets save them. Every cell stays text."""

import csv
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from devicebench.data.listing import other_files, unordered_files
from devicebench.data.names import PAPERWORK, image_key
from devicebench.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
DELIMITERS = "\t;,| "
HEAD_ROWS = 200
MIN_PIXELS = 64
NUMBER = re.compile(r"-?\d+(?:[.,]\d*)?(?:[eE][-+]?\d+)?")

Row = tuple[int, list[str]]
"""Its line in the file, and its cells."""


def rows(path: Path, delimiter: str) -> Iterator[Row]:
    """But for blank ones. Bytes that are not text become U+FFFD, which matters only in a cell that is used."""
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}. Save it as CSV again.") from None


def heads(path: Path, count: int = HEAD_ROWS) -> dict[str, list[Row]]:
    """The first rows by each delimiter that can read them. What they hold shows which is the right one."""
    found = {}
    for delimiter in DELIMITERS:
        with suppress(UserError):
            found[delimiter] = list(islice(rows(path, delimiter), count))
    return found


def tables_in(folder: Path) -> list[Path]:
    """Those that could be a dataset's own. A text file for each image is an annotation, and no table."""
    tables = [file for file in other_files(folder) if file.suffix.lower() in TABLE_SUFFIXES]
    return [table for table in tables if not PAPERWORK.search(table.name)] if len(tables) <= 20 else []


def tables_naming(tables: list[Path], folder: Path) -> list[Path]:
    """Those whose first rows name images below the folder, with something beside each."""
    waiting = {
        table: {image_key(cell) for head in heads(table).values() for _, row in head if len(row) > 1 for cell in row}
        for table in dict.fromkeys(tables)
    }
    for path in unordered_files(str(folder)):
        if not waiting:
            break
        key = image_key(path)
        waiting = {table: keys for table, keys in waiting.items() if key not in keys}
    return [table for table in dict.fromkeys(tables) if table not in waiting]


def image_shape(values: int) -> tuple[int, int, int] | None:
    """Of a square image, grey or in colour, that has this many values."""
    for channels in (1, 3):
        side = math.isqrt(values // channels)
        if values >= MIN_PIXELS and side * side * channels == values:
            return side, side, channels
    return None


def widest_head(path: Path) -> tuple[str, list[Row]]:
    """For a table of pixels: its delimiter, and its first rows without any title."""
    long = {key: [row for row in head if len(row[1]) >= MIN_PIXELS] for key, head in heads(path, 10).items()}
    return next(((delimiter, head) for delimiter, head in long.items() if head), (",", []))


def holds_pixels(path: Path) -> bool:
    if path.suffix.lower() not in TABLE_SUFFIXES:
        return False
    _, head = widest_head(path)
    return bool(head) and sum(bool(NUMBER.fullmatch(cell)) for cell in head[-1][1]) >= MIN_PIXELS
