"""Whether a checkpoint that names its classes numbers them as the data does."""

import re
from collections import defaultdict
from collections.abc import Iterator

from devicebench.models.checkpoint import Checkpoint

NAMING_KEYS = r"(?:.*\.)?\w*(?:class|label|categor|names)\w*"


def other_class_order(checkpoint: Checkpoint, classes: list[str]) -> list[str] | None:
    """The file's classes in its order, if it gives one of the data's another number."""
    ours = [name.casefold() for name in classes]
    for stored in _stored_orders(checkpoint):
        theirs = [name.casefold() for name in stored]
        moved = any(name in ours and ours.index(name) != number for number, name in enumerate(theirs))
        if moved and len(set(theirs)) == len(theirs) == len(ours):
            return stored
    return None


def _stored_orders(checkpoint: Checkpoint) -> Iterator[list[str]]:
    """From a list of names, or a dictionary that leads from names to numbers or back."""
    numbered: dict[str, dict[int, str]] = defaultdict(dict)
    for key, value in checkpoint.entries.items():
        if isinstance(value, list | tuple) and re.fullmatch(NAMING_KEYS, key, re.IGNORECASE):
            yield list(map(str, value))
        elif found := re.fullmatch(rf"({NAMING_KEYS})\.(.+)", key, re.IGNORECASE):
            if isinstance(value, int):
                numbered[found[1]][value] = found[2]
            elif isinstance(value, str) and found[2].isdecimal():
                numbered[found[1]][int(found[2])] = value
    for names in numbered.values():
        yield [names[number] for number in sorted(names)]
