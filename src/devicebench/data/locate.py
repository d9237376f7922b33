"""Recognising a dataset's format from what is at its path."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from devicebench.data.listing import IMAGE_SUFFIXES, content_digest, is_junk, subfolders, unordered_files
from devicebench.data.sources import IDX_FILES
from devicebench.errors import UserError
from devicebench.files import digest

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# A word of a folder's name that makes it a split. A test split is preferred to a validation split.
SPLIT_WORDS = {
    split: re.compile(f"(?:{words})(?:set|data|images?|集)?")
    for split, words in [
        ("train", "train|training|训练"),
        ("test", "test|testing|测试"),
        ("validation", "val|valid|validation|validate|eval|dev|holdout|验证"),
    ]
}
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


def local_content(name: str, source: Path, cache: Path) -> str:
    try:
        paths = locate(name, source).paths
        return digest(content_digest(paths, cache), [path.name for path in paths[1:]])
    except OSError as error:
        raise UserError(f"datasets.{name}.path: cannot read {error.filename}: {error.strerror}.") from None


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
        raise UserError(
            f"datasets.{name}.path: {path} holds several datasets. Point it at one of: {options}. "
            "If they are the splits of one, unpack them into train/ and test/."
        )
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
    return [inner for inner in subfolders(folder) if next(unordered_files(str(inner)), None)]


def split_of(folder: Path) -> str | None:
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name).lower())
    return next((split for split, pattern in SPLIT_WORDS.items() if any(map(pattern.fullmatch, words))), None)


def _class_names(folder: Path) -> set[str]:
    return {unicodedata.normalize("NFC", inner.name).casefold() for inner in class_folders(folder)}


def _split_folders(folder: Path) -> Located | None:
    # Some archives repeat the name: train/train/CLASS.
    inner = [each / each.name if (each / each.name).is_dir() else each for each in class_folders(folder)]
    train, *held_out = (
        [each for each in inner if split_of(each) == split and _class_names(each)] for split in SPLIT_WORDS
    )
    if not train:
        if {"train"} < set(map(split_of, inner)) <= set(SPLIT_WORDS):
            raise UserError(f"{folder}: the training images are not in class folders. Move them to train/CLASS/.")
        return None
    candidates = [each for split in held_out for each in split]
    fitting = [each for each in candidates if _class_names(each) & _class_names(train[0])]
    # Test images that lie in no class folder, or in a single one such as `unknown`, have no labels.
    unused = [each for each in inner if not split_of(each) or (each in candidates and len(_class_names(each)) > 1)]
    if len(train) > 1 or (unused and not fitting):
        raise UserError(
            f"{folder}: cannot tell the splits apart among {', '.join(each.name for each in inner)}. Name them train "
            "and test, with the same class folders in each; or give one folder of classes as path."
        )
    return Located("folders", [train[0], *fitting[:1]])


def _class_folders(folder: Path) -> Located | None:
    classes = class_folders(folder)
    if len(classes) < 2 or any(_split_folders(inner) for inner in classes):
        return None
    # color/{cat,dog} beside grey/{cat,dog}, or a copy of the whole inside itself: these are no classes.
    seen = Counter(name for each in [folder, *classes] for name in _class_names(each))
    if len(repeated := sorted(name for name, count in seen.items() if count > 1)) > 1:
        raise UserError(
            f"{folder}: the folders {', '.join(repeated[:3])} occur in several places, so it is unclear which level "
            "holds the classes. Give the folder that holds them as path, or name the splits train and test."
        )
    return Located("folders", [folder])


RECOGNISERS: list[Callable[[Path], Located | None]] = [_idx, _cifar, _split_folders, _class_folders]
