"""Recognising a dataset's format from what is at its path."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from devicebench.config.dataset import BY_FOLDERS, Dataset
from devicebench.data import layouts
from devicebench.data.listing import content_digest, other_files, subfolders, unordered_files
from devicebench.data.names import by_split
from devicebench.data.sources import IDX_FILES
from devicebench.data.tables import holds_pixels, tables_in, tables_naming
from devicebench.errors import UserError
from devicebench.files import absolute, digest

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
IDX_NAME = re.compile(r"(.*?)[-_]?(train|t10k|test)-((?:images-idx3|labels-idx1)-ubyte)")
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
    """What is read, in the order that the format's reader expects."""
    tables: list[Path] = field(default_factory=list)
    """Files that label the images."""
    pattern: str | None = None


def locate(name: str, path: Path, options: Dataset) -> Located:
    if not path.exists():
        raise UserError(f"datasets.{name}.path: {path} does not exist. Relative paths start at {Path.cwd()}.")
    if options.label_files or options.pattern:
        return _as_told(name, path, options)
    try:
        found = _recognise(name, path, options, depth=0)
    except layouts.NoClassesError:
        if found := _guess_labels(path, options):
            return found
        raise
    if found := found or _guess_labels(path, options):
        return found
    raise UserError(
        f"datasets.{name}.path: found no dataset at {path}. It should hold train/CLASS/* and test/CLASS/* "
        "image folders, two or more class folders, the four IDX files, CIFAR's batches or a torchvision "
        f"root, or be an .npz file, a CSV file of pixels, a zip or a tar. {layouts.OTHER_LABELS}"
    )


def with_absolute_labels(options: Dataset) -> Dataset:
    """A name that is no file here stays as it is, and is looked for inside the dataset."""
    found = {file: str(absolute(file)) for file in options.label_files if absolute(file).is_file()}
    return options.model_copy(update={"labels": [found.get(file, file) for file in options.labels]})


def local_content(name: str, source: Path, options: Dataset, cache: Path) -> str:
    try:
        found = locate(name, source, options)
        paths = found.paths + found.tables
        # A name can decide a split.
        names = [path.name for path in paths[1:]] + [Path(file).name for file in options.labels]
        return digest(content_digest(paths, cache), names)
    except OSError as error:
        raise UserError(f"datasets.{name}.path: cannot read {error.filename}: {error.strerror}.") from None


def _is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(ARCHIVE_SUFFIXES)


def _as_told(name: str, path: Path, options: Dataset) -> Located:
    if _is_archive(path):
        return Located("archive", [path], [Path(file) for file in options.label_files if Path(file).is_file()])
    if path.is_file() or not next(unordered_files(str(path)), None):
        raise UserError(f"datasets.{name}.path: {path} holds no image files. Give their folder, or its zip or tar.")
    tables = []
    for file in options.label_files:
        places = [folder / file for folder in layouts.wrappers(path)]
        table = next(filter(Path.is_file, places), None)
        if table is None:
            raise UserError(f"datasets.{name}.labels: there is no file {file} in {Path.cwd()} or in {path}.")
        tables.append(table)
    return Located("images", [path], tables, options.pattern)


def _guess_labels(path: Path, options: Dataset) -> Located | None:
    """For images whose folders are not their classes."""
    if path.is_file() or BY_FOLDERS in options.labels:
        return None
    around = layouts.wrappers(path)
    nearby = [table for folder in [*around, *subfolders(around[-1])] for table in tables_in(folder)]
    if tables := tables_naming(nearby, path):
        return Located("images", [path], tables)
    return Located("images", [path], pattern=layouts.NUMBERED) if layouts.names_hold_classes(path) else None


def _recognise(name: str, path: Path, options: Dataset, depth: int) -> Located | None:
    if path.is_file():
        if _is_archive(path):
            return Located("archive", [path])
        if depth == 0 and holds_pixels(path):
            return Located("pixel table", [path])
        return Located("npz", [path]) if path.suffix.lower() == ".npz" else None
    usual = [path / place for place in USUAL_PLACES.get(name, []) if (path / place).exists()]
    for place in usual:
        if found := _recognise(name, place, options, depth + 1):
            return found
    if found := _idx(name, path) or _cifar(path) or _folders(path, options):
        return found
    # A wrapper: one folder or archive, perhaps with a README beside it.
    inner = subfolders(path) or other_files(path)
    nested = [found for item in inner if depth < 6 and (found := _recognise(name, item, options, depth + 1))]
    if len(nested) > 1:
        places = ", ".join(str(os.path.commonpath(found.paths)) for found in nested)
        raise UserError(
            f"datasets.{name}.path: {path} holds several datasets. Point it at one of: {places}. "
            "If they are the splits of one, unpack them into train/ and test/."
        )
    return nested[0] if nested else _pixel_tables(path)


def _idx(name: str, folder: Path) -> Located | None:
    sets: dict[str, dict[str, Path]] = {}
    for file in other_files(folder):
        # Unpacking tools turn train-images-idx3-ubyte.gz into train-images.idx3-ubyte.
        if match := IDX_NAME.fullmatch(file.name.lower().removesuffix(".gz").replace(".", "-")):
            prefix, split, kind = match.groups()
            sets.setdefault(prefix, {})[f"{split.replace('test', 't10k')}-{kind}"] = file
    if not sets:
        return None
    files = sets.get(name.lower()) or sets.get("")
    if not files and len(sets) > 1:
        raise UserError(f"{folder} holds several sets of IDX files. Name the dataset as one of: {', '.join(sets)}.")
    files = files or next(iter(sets.values()))
    if missing := [each for each in IDX_FILES if each not in files]:
        raise UserError(f"{folder} lacks {', '.join(missing)}. Copy all four IDX files there.")
    return Located("idx", [files[each] for each in IDX_FILES])


def _cifar(folder: Path) -> Located | None:
    for names in CIFAR_FILES:
        if (folder / names[0]).is_file() and (folder / names[1]).is_file():
            if missing := [name for name in names if not (folder / name).is_file()]:
                raise UserError(f"{folder} lacks {', '.join(missing)}. Unpack the CIFAR archive again.")
            return Located("cifar", [folder / name for name in names])
    return None


def _folders(folder: Path, options: Dataset) -> Located | None:
    splits = layouts.split_folders(folder) or layouts.lone_split(folder)
    if not splits:
        return None
    if BY_FOLDERS not in options.labels:
        layouts.refuse_false_classes(splits[0])
    if len(splits) == 1 and splits[0] != folder and BY_FOLDERS not in options.labels:
        # Held-out images that lie in no class folders may have a table.
        for held_out in layouts.held_out_folders(folder):
            if tables := tables_naming([*tables_in(held_out), *tables_in(folder)], held_out):
                return Located("folders", [*splits, held_out], tables)
    return Located("folders", splits)


def _pixel_tables(folder: Path) -> Located | None:
    tables = [table for table in tables_in(folder) if holds_pixels(table)]
    splits = by_split(tables)
    if len(tables) > 1 and len(splits["train"]) != 1:
        raise UserError(
            f"{folder} holds several tables of pixels: {', '.join(table.name for table in tables)}. "
            "Give one as path, or keep one with train in its name and one with test."
        )
    chosen = [table for split in splits.values() for table in split] or tables
    return Located("pixel table", chosen) if chosen else None
