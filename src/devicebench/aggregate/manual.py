"""The manual's tables of columns. `python -m devicebench.aggregate.manual docs/report.md` brings them up to date."""

import sys
from pathlib import Path

from devicebench.aggregate.tables import CONTENTS
from devicebench.study.layout import TABLES

START = "<!-- Generated from the columns in aggregate/ by `make format`. -->\n"
END = "<!-- End of the generated part. -->\n"


def updated(manual: str) -> str:
    lines = []
    for name, table in zip(TABLES, CONTENTS, strict=True):
        lines += ["", f"### {name}", "", f"It has a row per {table.row}.", "", "| column | meaning |", "|---|---|"]
        lines += [f"| `{column.name}` | {column.meaning} |" for column in table.columns]
    before, after = manual[: manual.index(START)], manual[manual.index(END) :]
    return before + START + "\n".join(lines) + "\n\n" + after


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
