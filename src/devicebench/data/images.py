"""Image files, in class folders or with their classes in a table or in their names."""

import math
import os
import sqlite3
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from statistics import median_low

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from devicebench.config.dataset import Dataset
from devicebench.data.catalogue import Catalogue
from devicebench.data.labels import Labeller
from devicebench.data.locate import Located
from devicebench.data.names import readable, some
from devicebench.data.pixels import GREY_MODES, Span, conform, is_deep, span_for, value_range
from devicebench.data.raw import MAX_PIXELS, Piece, Raw, draw_held_out, in_order, refuse_oversize
from devicebench.errors import UserError, is_machine_failure

MAX_DEFAULT_SIDE = 224
"""The largest side to which images are scaled if the study gives no size."""
MAX_KEPT_SIDE = 256
"""The largest side at which images that all have one size are kept as they are."""


def read(found: Located, options: Dataset, db: sqlite3.Connection) -> Raw:
    """Give each image file its class and split, and return a dataset that decodes them as it is read."""
    root = Path(os.path.commonpath(found.paths))
    files = Catalogue(db, root, found.paths)
    raw = Raw([], ())
    labeller = Labeller(files, options, raw)
    labeller.label(found)
    raw.has_table = bool(labeller.tables)
    raw.is_numbered = found.format != "folders"
    raw.unused = _unused_files(files, found, labeller.tables)
    _Reader(files, options, raw).fill()
    return raw


def _unused_files(files: Catalogue, found: Located, used_tables: list[Path]) -> Iterator[str]:
    """Yield the files in the images' folders that have no class, and the tables beside them that gave none."""
    used = {str(table) for table in used_tables}
    for path in files.unused():
        if files.full_path(path) not in used:
            yield files.full_path(path)
    for table in found.tables:
        is_listed = any(table.is_relative_to(folder) for folder in found.paths)
        if not is_listed and str(table) not in used:
            yield str(table)


class _Reader:
    """A reader that fills a `Raw` with the classes and pixels of the images in a labelled catalogue."""

    def __init__(self, files: Catalogue, options: Dataset, raw: Raw) -> None:
        self.files = files
        self.options = options
        self.raw = raw
        # These map paths to reasons. A file with a bad header is left out before a random split is drawn, and one
        # whose pixels cannot be decoded only after it.
        self.unreadable: dict[str, str] = {}
        self.undecodable: dict[str, str] = {}
        # The range of the pixel values in images of more than 8 bits.
        self.lowest = math.inf
        self.highest = -math.inf
        self.counts: dict[str, Counter[str]] = {}
        # train/Cat and test/cat are one class, unless one split has both Cat and cat.
        self.fold_case = True
        for split in ("train", "test"):
            classes = files.classes(split)
            if classes:
                self.counts[split] = classes
            if len({readable(label).casefold() for label in classes}) < len(classes):
                self.fold_case = False

    def fill(self) -> None:
        """Choose the classes and the images' shape, and set up the decoding, which happens as the pieces are read."""
        raw = self.raw
        raw.classes = self._class_names()
        self._check_classes()
        numbers = {self._key(name): number for number, name in enumerate(raw.classes)}
        size, channels = self._survey()
        total = sum(counts.total() for counts in self.counts.values())
        refuse_oversize(self.files.root, total * size[0] * size[1] * channels, self.options)
        raw.split_at_random = "test" not in self.counts
        raw.pieces = self._pieces(numbers, size, channels)

    def _class_names(self) -> list[str]:
        """Return the classes in order. Where the splits spell one differently, the training split's spelling wins."""
        names = {}
        for labels in reversed(self.counts.values()):
            for label in labels:
                names[self._key(label)] = readable(label)
        if self.raw.is_numbered:
            return in_order(names.values())
        return sorted(names.values())

    def _key(self, label: str) -> str:
        """Return the text that all spellings of a class share."""
        if self.fold_case:
            return readable(label).casefold()
        return readable(label)

    def _check_classes(self) -> None:
        """Refuse classes that have one image each, and warn of classes that differ only in case."""
        train = self.counts["train"]
        if self.raw.is_numbered and len(train) == train.total() > 2:
            raise UserError(
                f"every image has a class of its own: {some(train, 3)}. Check the dataset's label_column or pattern."
            )
        spellings = Counter(name.casefold() for name in self.raw.classes)
        alike = [name for name in self.raw.classes if spellings[name.casefold()] > 1]
        if alike:
            self.raw.cautions.append(f"These classes differ only in case: {some(alike)}.")

    def _survey(self) -> tuple[tuple[int, int], int]:
        """Read every image's header, note those that cannot be read, and return the size and channels to use."""
        short_sides: Counter[int] = Counter()
        sizes: set[tuple[int, int]] = set()
        has_colour = False
        for split, label, path in self._labelled_files():
            try:
                with _open(self.files.full_path(path)) as image:
                    if is_deep(image):
                        low, high = value_range(image)
                        self.lowest = min(self.lowest, low)
                        self.highest = max(self.highest, high)
                    short_sides[min(image.size)] += 1
                    if image.mode not in GREY_MODES:
                        has_colour = True
                    if len(sizes) < 2:  # Two are enough to know that the sizes vary.
                        sizes.add((image.height, image.width))
            except Exception as error:  # Pillow's decoders raise all kinds.
                self.unreadable[path] = _reason(error)
                self.counts[split][label] -= 1
        if not sizes:
            self._refuse_unreadable()
        size = self._choose_size(list(sizes), short_sides)
        if self.options.channels:
            return size, self.options.channels
        if has_colour:
            return size, 3
        return size, 1

    def _labelled_files(self) -> Iterator[tuple[str, str, str]]:
        """Yield the split, class and path of every image."""
        for split, counts in self.counts.items():
            for label in counts:
                for path in self.files.members(split, label):
                    yield split, label, path

    def _choose_size(self, sizes: list[tuple[int, int]], short_sides: Counter[int]) -> tuple[int, int]:
        """Return the study's size, or the one size of all images if it is small, or else a square of typical size."""
        if self.options.size:
            return self.options.size
        if len(sizes) == 1 and max(sizes[0]) <= MAX_KEPT_SIDE:
            return sizes[0]
        side = min(median_low(short_sides.elements()), MAX_DEFAULT_SIDE)
        self.raw.notes.append(f"Images were scaled and cropped to {side} x {side}; the dataset's size key sets that.")
        return side, side

    def _span(self) -> Span:
        """Return the values that become black and white in images of more than 8 bits."""
        if self.lowest > self.highest:
            return 0, 255
        low, high = span_for(self.lowest, self.highest)
        self.raw.notes.append(f"Pixel values from {low:g} to {high:g} were scaled to 8 bits.")
        return low, high

    def _files(self) -> Iterator[tuple[str, str, bool]]:
        """Yield each readable file with its class, and whether it is for testing."""
        for split, counts in self.counts.items():
            for label in sorted(counts):
                paths = (path for path in self.files.members(split, label) if path not in self.unreadable)
                sides: Iterator[bool] = repeat(split == "test", counts[label])
                if self.raw.split_at_random:
                    sides = draw_held_out(readable(label), counts[label], self.options)
                for path, held_out in zip(paths, sides, strict=True):
                    yield path, label, held_out

    def _pieces(self, numbers: dict[str, int], size: tuple[int, int], channels: int) -> Iterator[Piece]:
        """Decode and yield each image. At the end, report those that could not be read."""
        span = self._span()
        for path, label, held_out in self._files():
            started = time.thread_time()
            try:
                with _open(self.files.full_path(path)) as image:
                    ImageOps.exif_transpose(image, in_place=True)
                    pixels = conform(image, size, channels, span)
            except Exception as error:
                self.undecodable[path] = _reason(error)
                continue
            self.raw.decode_seconds += time.thread_time() - started
            yield Piece(pixels[None], np.array([numbers[self._key(label)]]), np.array([held_out]))
        self.raw.skipped = len(self.unreadable) + len(self.undecodable)
        if self.raw.skipped and not self.options.skip_unreadable:
            self._refuse_unreadable()
        if self.raw.skipped:
            print("Skipped:", *self._problems(), sep="\n  ")

    def _problems(self) -> list[str]:
        """Return a line for each file that could not be read, with the reason."""
        problems = sorted((self.unreadable | self.undecodable).items())
        return [f"{readable(path)}: {reason}" for path, reason in problems]

    def _refuse_unreadable(self) -> None:
        problems = self._problems()
        fix = "Mend or remove them, or set the dataset's skip_unreadable: true."
        raise UserError("\n".join([f"{len(problems)} image files cannot be read. {fix}", *problems]))


def _open(path: str) -> Image.Image:
    """Open an image without decoding it, and refuse one that is over our own limit on pixels."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(path)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def _reason(error: Exception) -> str:
    """Return the reason why an image cannot be read. A failure of the machine is raised again."""
    if is_machine_failure(error):  # Skipping the file would store a passing failure in the dataset.
        raise error
    if isinstance(error, Image.DecompressionBombError):
        return f"over the limit of {MAX_PIXELS // 10**6} megapixels"
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a format that Pillow reads"
    return getattr(error, "strerror", None) or str(error)
