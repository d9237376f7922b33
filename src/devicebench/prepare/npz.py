"""NumPy archives with x_train, y_train, x_test and y_test. Images are streamed, never loaded whole."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from devicebench.config.settings import Dataset
from devicebench.errors import UserError, brief
from devicebench.prepare.raw import CHUNK_BYTES, Chunks, Raw, number_labels, refuse_oversize

KEYS = ("x_train", "y_train", "x_test", "y_test")


def read(paths: list[Path], options: Dataset) -> Raw:
    (path,) = paths
    with _opened(path) as archive:
        refuse_oversize(path, sum(member.file_size for member in archive.infolist()), options)
        members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
    if missing := [key for key in KEYS if key not in members]:
        raise UserError(
            f"{path} lacks {', '.join(missing)}; it has {', '.join(members) or 'nothing'}. "
            "Save it with np.savez(file, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    x_train, y_train, x_test, y_test = (members[key] for key in KEYS)
    labels = [_labels(path, y_train), _labels(path, y_test)]
    if (labels[0].dtype.kind == "U") != (labels[1].dtype.kind == "U"):
        raise UserError(f"{path}: one split's labels are text and the other's numbers. Use one kind for both.")
    classes, train, test = number_labels(*labels)
    return Raw(classes, _chunks(path, x_train, train), _chunks(path, x_test, test))


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UserError(f"{path} is not a whole .npz file ({brief(error)}). Save it again.") from None


def _rows(path: Path, member: str) -> Iterator[np.ndarray]:
    with _opened(path) as archive, archive.open(member) as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = header(file)
        if dtype.hasobject:
            raise UserError(
                f"{path}: {member} holds Python objects, and loading those could run code. Save it as a "
                "plain array: labels with np.asarray(labels).astype(str), images with np.stack(images)."
            )
        if not shape or 0 in shape:
            raise UserError(f"{path}: {member} is empty. Save at least one image in each split.")
        if by_column:  # Its rows are not stored one after another.
            yield np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            return
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        step = max(1, CHUNK_BYTES // row_bytes)
        for start in range(0, shape[0], step):
            count = min(step, shape[0] - start)
            yield np.frombuffer(file.read(count * row_bytes), dtype).reshape(count, *shape[1:])


def _labels(path: Path, member: str) -> np.ndarray:
    parts = []
    for rows in _rows(path, member):
        if rows.ndim == 2 and rows.shape[1] > 1 and np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all():
            rows = rows.argmax(1)
        if rows.size != len(rows):
            raise UserError(f"{path}: {member} is neither one label per image nor one-hot. Save it as either.")
        parts.append(rows.reshape(-1))
    labels = np.concatenate(parts)
    if labels.dtype.kind in "SU":
        return np.char.decode(labels) if labels.dtype.kind == "S" else labels
    if not (np.isfinite(labels) & (labels == np.round(labels.astype(np.float64)))).all():
        raise UserError(f"{path}: {member} holds fractions or NaN, not classes. Save whole numbers or text.")
    return labels.astype(np.int64)


def _scale(path: Path, member: str) -> int:
    """What the pixels must be multiplied by to span 0 to 255."""
    low, high = math.inf, -math.inf
    for rows in _rows(path, member):
        if rows.dtype == np.uint8:
            return 1
        if rows.dtype.kind not in "biuf" or not np.isfinite(rows).all():
            raise UserError(f"{path}: {member} holds NaN or values that are not numbers. Save pixels only.")
        low, high = min(low, float(rows.min())), max(high, float(rows.max()))
    if low < -1e-4 or high > 255:
        raise UserError(
            f"{path}: the pixels of {member} run from {low:g} to {high:g}. Save them as uint8 or as floats "
            "in [0, 1], and use the experiment's normalize key to shift and scale them."
        )
    return 255 if high <= 1 + 1e-4 else 1


def _chunks(path: Path, member: str, labels: np.ndarray) -> Chunks:
    scale = _scale(path, member)
    done = 0
    for rows in _rows(path, member):
        if rows.ndim == 3:
            rows = rows[..., None]
        elif rows.ndim == 4 and rows.shape[3] not in (1, 3, 4):
            rows = rows.transpose(0, 2, 3, 1)
        if rows.ndim != 4 or rows.shape[3] not in (1, 3, 4):
            raise UserError(
                f"{path}: {member} does not hold images with 1, 3 or 4 channels. Reshape it to "
                "(count, height, width), (count, height, width, channels) or (count, channels, height, width)."
            )
        if rows.dtype != np.uint8:
            rows = np.rint(rows.astype(np.float32) * scale).astype(np.uint8)
        if done + len(rows) <= len(labels):
            yield rows, labels[done : done + len(rows)]
        done += len(rows)
    if done != len(labels):
        raise UserError(f"{path}: {member} has {done} images for {len(labels)} labels. Save one label per image.")
