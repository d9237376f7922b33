"""Which of the user's files a task opens."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

SYSTEM = (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev", "/etc", "/usr", "/lib")
MOST_NAMED = 3


@contextmanager
def files_opened() -> Iterator[set[str]]:
    """For reading, through Python. What a compiled library opens by itself is not seen."""
    found: set[str] = set()
    listening = True

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if listening and event == "open" and not isinstance(arguments[0], int) and not arguments[2] & os.O_ACCMODE:
            found.add(os.fsdecode(arguments[0]))

    sys.addaudithook(note)  # It cannot be removed again.
    try:
        yield found
    finally:
        listening = False


def undeclared(opened: set[str], known: list[Path]) -> list[str]:
    """But for code, which is followed by other means, and libraries' own files and hidden caches."""
    covered = [*known, *(Path(folder).resolve() for folder in SYSTEM)]
    names = [
        path.name
        for path in sorted({Path(name).resolve() for name in opened if not name.endswith((".py", ".pyc"))})
        if path.is_file()
        and not any(map(path.is_relative_to, covered))
        and not any(part.startswith(".") or part == "site-packages" for part in path.parts)
    ]
    return names if len(names) <= MOST_NAMED else [*names[:MOST_NAMED], "and more"]
