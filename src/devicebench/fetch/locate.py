"""Recognising a dataset's format from what is at its path."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from devicebench.config.spellings import folded
from devicebench.errors import UserError
from devicebench.fetch.listing import IMAGE_SUFFIXES, is_junk, subfolders, unordered_images
from devicebench.fetch.sources import IDX_FILES

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
TRAIN_FOLDER = re.compile(r"(seg)?train(ing)?(set|data|images?)?")
TEST_FOLDERS = [
    re.compile(r"(seg)?test(ing)?(set|data|images?)?"),
    re.compile(r"(val|valid|validation|validate|eval|dev)(set|data|images?)?"),
]
CIFAR_FILES = [
    ["batches.meta", "test_batch", *(f"data_batch_{number}" for number in range(1, 6))],
    ["meta", "test", "train"],
    ["batches.meta.txt", "test_batch.bin", *(f"data_batch_{number}.bin" for number in range(1, 6))],
    ["fine_label_names.txt", "test.bin", "train.bin"],
]
# Where a torchvision root, or a folder of downloads, keeps each built-in dataset.
USUAL_PLACES = {
    "mnist": ["MNIST/raw", "raw"],
    "fashion-mnist": ["FashionMNIST/raw", "raw"],
    "cifar10": [
        "cifar-10-batches-py",
        "cifar-10-batches-bin",
        "cifar-10-python.tar.gz",
        "cifar-10-binary.tar.gz",
    ],
    "cifar100": [
        "cifar-100-python",
        "cifar-100-binary",
        "cifar-100-python.tar.gz",
        "cifar-100-binary.tar.gz",
    ],
}


@dataclass(frozen=True)
class Located:
    format: str
    paths: list[Path]
    """All that is read, in the order that the format's reader expects."""


def locate(name: str, path: Path) -> Located:
    if not path.exists():
        raise UserError(f"datasets.{name}.path: {path} does not exist. Relative paths start at {Path.cwd()}.")
    if found := _recognise(name, path, depth=0):
        return found
    raise UserError(
        f"datasets.{name}.path: found no dataset at {path}. It should hold train/CLASS/* and test/CLASS/* "
        "image folders, two or more class folders, the four IDX files, CIFAR's batches or a torchvision "
        "root, or be an .npz file, a zip or a tar."
    )


def _recognise(name: str, path: Path, depth: int) -> Located | None:
    if path.is_file():
        if path.name.lower().endswith(ARCHIVE_SUFFIXES):
            return Located("archive", [path])
        return Located("npz", [path]) if path.suffix.lower() == ".npz" else None
    usual = [path / place for place in USUAL_PLACES.get(name, []) if (path / place).exists()]
    for place in usual:
        if found := _recognise(name, place, depth + 1):
            return found
    for recogniser in RECOGNISERS:
        if found := recogniser(path):
            return found
    # A wrapper: one folder or archive, perhaps with a README beside it.
    inner = subfolders(path) or [file for file in _files(path) if _recognise(name, file, depth)]
    nested = [found for item in inner if depth < 6 and (found := _recognise(name, item, depth + 1))]
    if len(nested) > 1:
        options = ", ".join(str(os.path.commonpath(found.paths)) for found in nested)
        raise UserError(f"datasets.{name}.path: {path} holds several datasets. Point it at one of: {options}.")
    return nested[0] if nested else None


def _files(folder: Path) -> list[Path]:
    """The files of a folder, but for images, of which there may be millions."""
    with os.scandir(folder) as entries:
        return sorted(
            Path(entry)
            for entry in entries
            if not entry.name.lower().endswith(IMAGE_SUFFIXES) and entry.is_file() and not is_junk(entry.name)
        )


def _idx(folder: Path) -> Located | None:
    # Unpacking tools turn train-images-idx3-ubyte.gz into train-images.idx3-ubyte.
    files = {file.name.lower().removesuffix(".gz").replace(".", "-"): file for file in _files(folder)}
    missing = [name for name in IDX_FILES if name not in files]
    if 0 < len(missing) < len(IDX_FILES):
        raise UserError(f"{folder} lacks {', '.join(missing)}. Copy all four IDX files there.")
    return None if missing else Located("idx", [files[name] for name in IDX_FILES])


def _cifar(folder: Path) -> Located | None:
    for names in CIFAR_FILES:
        if (folder / names[0]).is_file() and (folder / names[1]).is_file():
            if missing := [name for name in names if not (folder / name).is_file()]:
                raise UserError(f"{folder} lacks {', '.join(missing)}. Unpack the CIFAR archive again.")
            return Located("cifar", [folder / name for name in names])
    return None


def class_folders(folder: Path) -> list[Path]:
    return [inner for inner in subfolders(folder) if next(unordered_images(str(inner)), None)]


def _split_folders(folder: Path) -> Located | None:
    def splits(pattern: re.Pattern[str]) -> list[Path]:
        found = [inner for inner in subfolders(folder) if pattern.fullmatch(folded(inner.name))]
        # Some archives repeat the name: train/train/CLASS.
        found = [inner / inner.name if (inner / inner.name).is_dir() else inner for inner in found]
        return [inner for inner in found if class_folders(inner)]

    train, held_out = splits(TRAIN_FOLDER), [split for pattern in TEST_FOLDERS for split in splits(pattern)]
    if train:
        return Located("folders", [train[0], *held_out[:1]])
    names = [folded(inner.name) for inner in class_folders(folder)]
    if len(names) > 1 and all(any(split.fullmatch(name) for split in [TRAIN_FOLDER, *TEST_FOLDERS]) for name in names):
        raise UserError(f"{folder}: the training images are not in class folders. Move them to train/CLASS/.")
    return None


def _class_folders(folder: Path) -> Located | None:
    classes = class_folders(folder)
    if len(classes) < 2 or any(_split_folders(inner) for inner in classes):
        return None
    return Located("folders", [folder])


RECOGNISERS: list[Callable[[Path], Located | None]] = [_idx, _cifar, _split_folders, _class_folders]
