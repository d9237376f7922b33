"""What the names of files and folders say about them."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from devicebench.data.listing import IMAGE_SUFFIXES

# A word of a name that makes it a split. A test split is preferred to a validation split.
SPLIT_WORDS = {
    split: re.compile(f"(?:{words})(?:set|data|images?|labels|集)?")
    for split, words in [
        ("train", "train|training|训练"),
        ("test", "test|testing|测试"),
        ("validation", "val|valid|validation|validate|eval|dev|holdout|验证"),
    ]
}
MASK = r"(?:mask|seg|segmentation|gt|ground[ _-]?truth|annotation|label)s?"
MASK_FOLDER = re.compile(MASK, re.IGNORECASE)
MASK_AFFIX = re.compile(rf"^{MASK}[ _.-]|[ _.-]{MASK}(?:[ _-]?\d+)?$", re.IGNORECASE)
PAPERWORK = re.compile(r"read_?me|licen[cs]e|citation|copying|requirements|submission", re.IGNORECASE)


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of(name: str) -> str | None:
    found = words(name)
    return next((split for split, pattern in SPLIT_WORDS.items() if any(map(pattern.fullmatch, found))), None)


def by_split(paths: list[Path]) -> dict[str, list[Path]]:
    """In the order train, test, validation. Paths that name no split are left out."""
    return {split: [path for path in paths if split_of(path.name) == split] for split in SPLIT_WORDS}


def readable(name: str) -> str:
    """macOS stores accents apart from their letters, and old archives hold names that are not UTF-8."""
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def some(names: Iterable[str], most: int = 10) -> str:
    """A list for a message."""
    listed = [readable(name) for name in names]
    shown = ", ".join(listed[:most])
    return f"{shown} and {len(listed) - most:,} more" if len(listed) > most else shown


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def stem(name: str) -> str:
    """An image's name without its suffix. Any other dot belongs to the name."""
    return name.rpartition(".")[0] if is_image(name) else name


def image_key(path: str) -> str:
    """What an image's path shares with any way to name it in a table, where spreadsheets turn 007 into 7."""
    name = stem(readable(path).replace("\\", "/").rpartition("/")[2]).casefold()
    return (name.lstrip("0") or "0") if name.isdecimal() else name
