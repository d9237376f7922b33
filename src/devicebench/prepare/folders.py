"""Image folders: a folder per class, with or without a split above them."""

import random
import time
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from devicebench.config.settings import Dataset
from devicebench.data.listing import sorted_files
from devicebench.data.locate import class_folders, split_of
from devicebench.errors import UserError
from devicebench.prepare.pixels import GREY_MODES, conform
from devicebench.prepare.raw import MAX_PIXELS, Chunks, Raw, refuse_oversize

MAX_DEFAULT_SIDE = 224
MAX_KEPT_SIDE = 256


def read(paths: list[Path], options: Dataset) -> Raw:
    return _Reader(paths, options).raw


def _class_name(folder: Path) -> str:
    """macOS stores accents apart from their letters, and old archives hold names that are not UTF-8."""
    return unicodedata.normalize("NFC", folder.name).encode(errors="backslashreplace").decode()


class _Reader:
    def __init__(self, splits: list[Path], options: Dataset) -> None:
        self.options = options
        self.root = splits[0].parent if len(splits) > 1 else splits[0]
        # Files with a bad header take no part in a random split; those that fail later already have.
        self.unreadable: dict[str, str] = {}
        self.undecodable: dict[str, str] = {}
        self.folders = [class_folders(split) for split in splits]
        # train/Cat and test/cat are one class, unless a split tells the two apart.
        self.fold_case = all(len({_class_name(f).casefold() for f in split}) == len(split) for split in self.folders)
        names = {self._key(folder): _class_name(folder) for split in self.folders[::-1] for folder in split}
        classes = sorted(names.values())
        self.labels = {key: classes.index(name) for key, name in names.items()}
        self.raw = Raw(classes, self._chunks(test=False), self._chunks(test=True))
        self.counts: Counter[Path] = Counter()
        self.size, self.channels = self._survey()
        refuse_oversize(self.root, self.counts.total() * self.size[0] * self.size[1] * self.channels, options)
        if len(splits) == 1:
            self.raw.notes.append(f"{options.test_fraction:.0%} of each class was held out at random for testing.")
        elif split_of(splits[1]) != "test":
            self.raw.notes.append(f"The folder '{splits[1].name}' is the test split.")

    def _key(self, folder: Path) -> str:
        return _class_name(folder).casefold() if self.fold_case else _class_name(folder)

    def _survey(self) -> tuple[tuple[int, int], int]:
        """Read every header: count the images, and choose a size and the channels."""
        short_sides: Counter[int] = Counter()
        sizes, colour = set[tuple[int, int]](), False
        for folder in (folder for split in self.folders for folder in split):
            for path in sorted_files(folder):
                try:
                    with _open(path) as image:
                        short_sides[min(image.size)] += 1
                        colour |= image.mode not in GREY_MODES
                        if len(sizes) < 2:
                            sizes.add((image.height, image.width))
                    self.counts[folder] += 1
                except Exception as error:  # Pillow's decoders raise all kinds.
                    self.unreadable[path] = _reason(error)
        if not sizes:
            self._refuse_unreadable()
        channels = self.options.channels or (3 if colour else 1)
        if self.options.size:
            return self.options.size, channels
        if len(sizes) == 1 and max(size := next(iter(sizes))) <= MAX_KEPT_SIDE:
            return size, channels
        side = min(_median(short_sides), MAX_DEFAULT_SIDE)
        self.raw.notes.append(f"Images were scaled and cropped to {side} x {side}; the dataset's size key sets that.")
        return (side, side), channels

    def _files(self, folder: Path, test: bool) -> Iterator[str]:
        paths = (path for path in sorted_files(folder) if path not in self.unreadable)
        if len(self.folders) > 1:
            yield from paths
            return
        # Selection sampling: an exact share of the class, without holding its list.
        left = self.counts[folder]
        wanted = min(left - 1, max(1, round(left * self.options.test_fraction)))
        draws = random.Random(f"{self.options.split_seed} {_class_name(folder)}")
        for path in paths:
            held_out = draws.random() * left < wanted
            left, wanted = left - 1, wanted - held_out
            if held_out == test:
                yield path

    def _chunks(self, test: bool) -> Chunks:
        for folder in self.folders[-1 if test else 0]:
            label = np.array([self.labels[self._key(folder)]])
            for path in self._files(folder, test):
                started = time.thread_time()
                try:
                    with _open(path) as image:
                        ImageOps.exif_transpose(image, in_place=True)
                        pixels = conform(image, self.size, self.channels)
                except Exception as error:
                    self.undecodable[path] = _reason(error)
                    continue
                self.raw.decode_seconds += time.thread_time() - started
                yield pixels[None], label
        self.raw.skipped = len(self.unreadable) + len(self.undecodable)
        if test and self.raw.skipped and not self.options.skip_unreadable:
            self._refuse_unreadable()
        if test and self.raw.skipped:
            print("Skipped:", *self._problems(), sep="\n  ")

    def _problems(self) -> list[str]:
        problems = sorted((self.unreadable | self.undecodable).items())
        return [f"{Path(path).relative_to(self.root)}: {reason}" for path, reason in problems]

    def _refuse_unreadable(self) -> None:
        problems = self._problems()
        fix = "Mend or remove them, or set the dataset's skip_unreadable: true."
        raise UserError("\n".join([f"{len(problems)} image files cannot be read. {fix}", *problems]))


def _open(path: str) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(path)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"over the limit of {MAX_PIXELS // 10**6} megapixels"
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a format that Pillow reads"
    return getattr(error, "strerror", None) or str(error)


def _median(counts: Counter[int]) -> int:
    values = sorted(counts)
    return values[int(np.searchsorted(np.cumsum([counts[value] for value in values]), counts.total() / 2))]
