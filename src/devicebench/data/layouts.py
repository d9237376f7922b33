"""Telling from folders of images which are splits, which are classes, and which are neither."""

import os
import re
from collections import Counter
from pathlib import Path

from devicebench.data.listing import other_files, subfolders, unordered_files
from devicebench.data.names import MASK_FOLDER, SPLIT_WORDS, by_split, readable, some, split_of, words
from devicebench.errors import UserError

OTHER_LABELS = "For classes in a table, set the dataset's labels to that file; for classes in file names, set pattern."
NUMBERED = r"^([^\W\d_]\D*?)[ ._(-]*\d+\)?\.\w+$"
"""As cat.12.jpg, or great_dane_7.jpg."""
# Words for how files are kept, rather than for what they show.
PIECES = re.compile(r"(?:part|batch|fold|chunk|shard|split|subset|set|vol|volume|disc|disk|folder|archive|image|img)s?")
STORAGE = re.compile(
    r"(?:image|img|jpe?g|png|pic|picture|photo|frame|file|dsc[fn]?|pxl|screenshot|thumbnail|mask|label|annotation|gt"
    r"|data|dataset|raw|processed|input|output|result|run|log|checkpoint|doc|asset|static|media|resource|fig|figure"
    r"|plot|src|script|notebook|example|sample|demo)s?"
)
CODE = (".py", ".ipynb", ".toml", "makefile", "snakefile")


class NoClassesError(UserError):
    """The folders are not the classes, which may yet be found in a table or in the files' names."""


def class_folders(folder: Path) -> list[Path]:
    return [inner for inner in subfolders(folder) if next(unordered_files(str(inner)), None)]


def wrappers(folder: Path) -> list[Path]:
    """The folder, and each below it that alone holds all its images."""
    chain = [folder]
    while len(chain) < 6 and len(inner := class_folders(chain[-1])) == 1:
        chain += inner
    return chain


def held_out_folders(folder: Path) -> list[Path]:
    splits = by_split(class_folders(folder))
    return splits["test"] + splits["validation"]


def _class_names(folder: Path) -> set[str]:
    return {readable(inner.name).casefold() for inner in class_folders(folder)}


def split_folders(folder: Path) -> list[Path]:
    """The training folder, and the test folder if one has its classes. Empty if there is no such layout."""
    # Some archives repeat the name: train/train/CLASS.
    inner = [each / each.name if (each / each.name).is_dir() else each for each in class_folders(folder)]
    train, *held_out = ([each for each in split if _class_names(each)] for split in by_split(inner).values())
    named = {split_of(each.name) for each in inner}
    if not train:
        if {"train"} < named <= set(SPLIT_WORDS):
            raise NoClassesError(
                f"{folder}: the training images are not in class folders. Move them to train/CLASS/. {OTHER_LABELS}"
            )
        return []
    candidates = [each for split in held_out for each in split]
    fitting = [each for each in candidates if _class_names(each) & _class_names(train[0])]
    # Test images that lie in no class folder, or in a single one such as `unknown`, have no labels.
    rivals = [each for each in candidates if len(_class_names(each)) > 1]
    # Beside two splits, a folder of loose images is an extra. Beside `train` alone, both may be classes.
    has_two_splits = bool(named & {"test", "validation"})
    rivals += [each for each in inner if not split_of(each.name) and (_class_names(each) or not has_two_splits)]
    if len(train) > 1 or (rivals and not fitting):
        raise NoClassesError(
            f"{folder}: cannot tell the splits apart among {some(each.name for each in inner)}. Name them train "
            "and test, with the same class folders in each; or give one folder of classes as path."
        )
    return [train[0], *fitting[:1]]


def lone_split(folder: Path) -> list[Path]:
    """The folder itself, if it holds class folders."""
    classes = class_folders(folder)
    if len(classes) < 2 or any(split_folders(inner) for inner in classes):
        return []
    # color/{cat,dog} beside grey/{cat,dog}, or a copy of the whole inside itself: these are no classes.
    seen = Counter(name for each in [folder, *classes] for name in _class_names(each))
    repeated = sorted(name for name, count in seen.items() if count > 1 and not MASK_FOLDER.fullmatch(name))
    if len(repeated) > 1:
        raise NoClassesError(
            f"{folder}: the folders {some(repeated)} occur in several places, so it is unclear which level "
            "holds the classes. Give the folder that holds them as path, or name the splits train and test."
        )
    return [folder]


def refuse_false_classes(folder: Path) -> None:
    classes = class_folders(folder)
    names = [inner.name for inner in classes]
    storage = sum(map(_is_storage, names))
    has_code = (folder / ".git").exists() or any(file.name.lower().endswith(CODE) for file in other_files(folder))
    if has_code and (storage or any(len(class_folders(inner)) > 2 for inner in classes)):
        looks_like = "parts of a project"
    elif _are_pieces(names):
        looks_like = "pieces of one collection"
    elif 2 * storage >= len(names):
        looks_like = "kinds of files"
    else:
        return
    raise NoClassesError(
        f"{folder}: the folders {some(names)} look like {looks_like}, not like classes. Give the folder that holds "
        f"the classes as path. {OTHER_LABELS} If these are the classes, set labels: folders."
    )


def _is_storage(name: str) -> bool:
    """As `raw_data` and `test_images` are. `train` alone may be a vehicle."""
    others = [word for word in words(name) if not split_of(word)]
    return bool(others) and all(map(STORAGE.fullmatch, others))


def _are_pieces(names: list[str]) -> bool:
    """Whether most are named alike, and end as part_1 or BatchB do."""
    stems = Counter(tuple(word for word in words(name) if len(word) > 1) for name in names)
    shared, count = stems.most_common(1)[0]
    return count > 1 and 2 * count > len(names) and bool(shared and PIECES.fullmatch(shared[-1]))


def names_hold_classes(folder: Path) -> bool:
    """Whether nearly all training images are named by a word and a number, with words that could be classes."""
    numbered, found, total = re.compile(NUMBERED), Counter[str](), 0
    training = by_split(class_folders(wrappers(folder)[-1]))["train"] or [folder]
    for path in (path for each in training for path in unordered_files(str(each))):
        total += 1
        if match := numbered.search(path.rpartition(os.sep)[2]):
            found[match[1]] += 1
    if len(found) < 2 or found.total() < max(0.9 * total, 4 * len(found)):
        return False
    return not (any(map(_is_storage, found)) or all(map(split_of, found)) or _are_pieces(list(found)))
