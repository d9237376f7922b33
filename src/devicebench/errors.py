"""The one error type for what a user can mend."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Printed as one message, without a traceback: the file or key, the cause and the fix."""


def error_text(message: object) -> str:
    """Format a message so that `error_in` finds all its lines again in a log."""
    return "error: " + str(message).strip().replace("\n", "\n  ")


def error_in(log: str) -> str | None:
    """The first message in a log that `error_text` formatted."""
    _, found, rest = ("\n" + log).partition("\nerror: ")
    if not found:
        return None
    first, *others = rest.split("\n")
    lines = [first]
    for line in others:
        if not line.startswith("  "):
            break
        lines.append(line[2:])
    return "\n".join(lines)


def brief(error: BaseException) -> str:
    """An exception's type and first line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}".removesuffix(": ")


def is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid spelling or, when none is near, all of them."""
    options = {option.lower(): option for option in valid}
    if nearest := difflib.get_close_matches(word.lower(), options, n=1):
        return f"Did you mean '{options[nearest[0]]}'?"
    return f"Choose from: {', '.join(options.values())}."
