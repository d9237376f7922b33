"""Files that a task opens and its study does not name."""

import sys
from pathlib import Path

SYSTEM = (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev", "/etc", "/usr", "/lib")
MOST_NAMED = 3


def undeclared(opened: set[Path], known: list[Path]) -> list[str]:
    """But for code, which is followed by other means, and libraries' own files and hidden caches."""
    covered = [*known, *(Path(folder).resolve() for folder in SYSTEM)]
    names = [
        path.name
        for path in sorted({path.resolve() for path in opened if path.suffix not in (".py", ".pyc")})
        if path.is_file()
        and not any(map(path.is_relative_to, covered))
        and not any(part.startswith(".") or part == "site-packages" for part in path.parts)
    ]
    return names if len(names) <= MOST_NAMED else [*names[:MOST_NAMED], "and more"]
