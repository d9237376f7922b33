"""Walking folders of any size in a fixed order, and telling when their content changed."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from devicebench.files import digest, scratch_database, write_whole

Suffixes = tuple[str, ...]
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
ANY_SUFFIX = ("",)
JUNK = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin"}


def is_junk(name: str) -> bool:
    """What operating systems and editors leave in folders."""
    return name.startswith(".") or name.lower() in JUNK


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not is_junk(entry.name))


def other_files(folder: Path) -> list[Path]:
    """The files of a folder, but for images, of which there may be millions."""
    with os.scandir(folder) as entries:
        return sorted(
            Path(entry)
            for entry in entries
            if not entry.name.lower().endswith(IMAGE_SUFFIXES) and entry.is_file() and not is_junk(entry.name)
        )


def unordered_files(folder: str, suffixes: Suffixes = IMAGE_SUFFIXES, above: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # A link that leads back up.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_junk(entry.name):
                continue
            if entry.is_dir():
                yield from unordered_files(entry.path, suffixes, (*above, real))
            elif entry.name.lower().endswith(suffixes):
                yield entry.path


def sorted_files(folder: Path, suffixes: Suffixes = IMAGE_SUFFIXES) -> Iterator[str]:
    """All such files below a folder. SQLite sorts on disk, so memory does not grow with their number."""
    with scratch_database() as db:
        db.execute("create table files (path blob)")
        rows = ((os.fsencode(path),) for path in unordered_files(str(folder), suffixes))
        db.executemany("insert into files values (?)", rows)
        for (path,) in db.execute("select path from files order by path"):
            yield os.fsdecode(path)


def link_targets(source: Path) -> set[Path]:
    """The folders into which a dataset's symbolic links lead."""
    targets = set()
    waiting = [source] if source.is_dir() else []
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.is_symlink() and (target := Path(entry).resolve()).exists():
                    folder = target if target.is_dir() else target.parent
                    if not folder.is_relative_to(source) and folder not in targets:
                        targets.add(folder)
                        waiting += [folder] if target.is_dir() else []
                elif entry.is_dir(follow_symlinks=False):
                    waiting.append(Path(entry))
    return {folder for folder in targets if not targets & set(folder.parents)}


def content_digest(paths: Iterable[Path], cache: Path, suffixes: Suffixes = IMAGE_SUFFIXES) -> str:
    """A digest of files, and of those in folders that have these suffixes: their content and their names.

    Content is read only when a size or a time differs from the last call's.
    """
    paths = list(paths)

    def files(ordered: bool) -> Iterator[tuple[bytes, str]]:
        for position, path in enumerate(paths):
            root = str(path)
            found: Iterable[str] = [root]
            if path.is_dir():
                found = sorted_files(path, suffixes) if ordered else unordered_files(root, suffixes)
            yield from ((os.fsencode(f"{position}{file[len(root) :]}\0"), file) for file in found)

    state = total_bytes = 0
    for name, file in files(ordered=False):
        with suppress(FileNotFoundError):  # A dangling link: `prepare` reports it.
            stat = os.stat(file)  # noqa: PTH116 (Path would double the time of a dry run)
            total_bytes += stat.st_size
            facts = b"%b %d %d %d" % (name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            state += int.from_bytes(hashlib.blake2b(facts, digest_size=16).digest())
    memo = cache / "digests" / digest(paths, suffixes)
    with suppress(OSError, ValueError):
        known_state, known_digest = memo.read_text().split()
        if known_state == str(state):
            return known_digest
    if total_bytes > 2**30:
        print(f"Reading {total_bytes / 1e9:.1f} GB at {paths[0]} to see whether it changed", file=sys.stderr)
    content = hashlib.sha256()
    for name, file in files(ordered=True):
        content.update(name)
        with suppress(OSError), open(file, "rb") as stream:  # noqa: PTH123
            while chunk := stream.read(2**16):
                content.update(chunk)
    with suppress(OSError):  # A cache that is read-only costs time, nothing else.
        write_whole(memo, f"{state} {content.hexdigest()[:12]}")
    return content.hexdigest()[:12]
