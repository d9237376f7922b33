"""Writing the prepared format, which `data.prepared` opens."""

import hashlib
import math
from collections import Counter
from pathlib import Path

from devicebench.config.dataset import Dataset
from devicebench.data.names import some
from devicebench.errors import UserError
from devicebench.files import scratch_database
from devicebench.prepare.pixels import conform_chunk
from devicebench.prepare.raw import CHUNK_BYTES, Chunks, Raw, refuse_oversize
from devicebench.records import DatasetInfo

DARK = 32
"""As when 12-bit images are stored in 16 bits."""


def write_prepared(raw: Raw, folder: Path, options: Dataset) -> None:
    if len(raw.classes) < 2:
        raise UserError(f"found only the class {raw.classes}. Classification needs two or more.")
    checksum = hashlib.sha256()
    counts = {"train": Counter[int](), "test": Counter[int]()}
    shape: tuple[int, ...] = ()
    written = brightest = 0
    with scratch_database() as db:
        for name, chunks in [("train", raw.train), ("test", raw.test)]:
            db.execute(f"create table {name} (image blob)")
            with (
                (folder / f"{name}.images").open("wb") as pixels,
                (folder / f"{name}.labels").open("wb") as numbers,
            ):
                for images, labels in _conformed(chunks, options):
                    shape = shape or images.shape[1:]
                    if images.shape[1:] != shape:
                        raise UserError(
                            f"training images are {shape} but test images {images.shape[1:]}. "
                            "Set the dataset's size and channels."
                        )
                    written, brightest = written + images.size, max(brightest, int(images.max()))
                    refuse_oversize("the prepared dataset", written, options)
                    pixels.write(images.tobytes())
                    numbers.write(labels.astype("<i4").tobytes())
                    digests = [hashlib.sha256(image.tobytes()).digest() for image in images]
                    db.executemany(f"insert into {name} values (?)", [(each[:12],) for each in digests])
                    for each, label in zip(digests, labels.tolist(), strict=True):
                        checksum.update(b"%b %b %d" % (name.encode(), each, label))
                        counts[name][label] += 1
        db.execute("create index known on train (image)")
        (duplicates,) = db.execute("select count(*) from test where image in (select image from train)").fetchone()
    if brightest < DARK:
        raw.cautions.append(f"The images are almost black: no pixel is above {brightest} of 255.")
    for name, found in counts.items():
        if not found:
            raise UserError(f"the {name} split has no images. Give each class at least two.")
        if absent := [label for number, label in enumerate(raw.classes) if number not in found]:
            (raw.cautions if name == "train" else raw.notes).append(
                f"The {name} split has no images of: {some(absent)}."
            )
    total = counts["train"].total() + counts["test"].total()
    DatasetInfo(
        classes=raw.classes,
        label_numbers=_label_numbers(raw),
        height=shape[0],
        width=shape[1],
        channels=shape[2],
        train_count=counts["train"].total(),
        test_count=counts["test"].total(),
        checksum=checksum.hexdigest(),
        decode_images_per_second=total / raw.decode_seconds if raw.decode_seconds else None,
        skipped=raw.skipped,
        duplicates=duplicates,
        notes=[_census(raw.classes, counts["train"], counts["test"]), *raw.notes],
        cautions=raw.cautions,
    ).write(folder / "dataset.json")


def _census(classes: list[str], train: Counter[int], test: Counter[int]) -> str:
    each = some(f"{name} ({train[number]:,} + {test[number]:,})" for number, name in enumerate(classes))
    return f"{train.total():,} training + {test.total():,} test images in {len(classes):,} classes: {each}."


def _label_numbers(raw: Raw) -> list[int]:
    if not raw.is_numbered or not all(name.isdecimal() and len(name) < 7 for name in raw.classes):
        return []
    numbers = [int(name) for name in raw.classes]
    return numbers if len(set(numbers)) == len(numbers) <= max(numbers) else []


def _conformed(chunks: Chunks, options: Dataset) -> Chunks:
    """At the wanted size, in pieces that stay small however much the images grow."""
    for images, labels in chunks:
        step = max(1, CHUNK_BYTES // (3 * math.prod(options.size or images.shape[1:3])))
        for start in range(0, len(images), step):
            piece = slice(start, start + step)
            yield conform_chunk(images[piece], options.size, options.channels), labels[piece]
