"""From a dataset's original files to its entry in the cache."""

import shutil
from collections.abc import Callable
from pathlib import Path

from devicebench.config.settings import Dataset
from devicebench.data.locate import locate
from devicebench.data.sources import CLASS_NAMES
from devicebench.errors import UserError
from devicebench.files import cache_entry
from devicebench.prepare import cifar, folders, idx, npz
from devicebench.prepare.archives import unpack
from devicebench.prepare.raw import Raw
from devicebench.prepare.store import write_prepared

READERS: dict[str, Callable[[list[Path], Dataset], Raw]] = {
    "idx": idx.read,
    "cifar": cifar.read,
    "npz": npz.read,
    "folders": folders.read,
}


def prepare(name: str, source: Path, options: Dataset, entry: Path, confirm: Callable[[], None] = lambda: None) -> None:
    """`confirm` is called after reading, and raises if the source is not what `entry` stands for."""
    with cache_entry(entry) as draft:
        if draft is None:
            return
        found = locate(name, source)
        unpacked = draft / "unpacked"
        try:
            if found.format == "archive":
                unpack(found.paths[0], unpacked, options)
                found = locate(name, unpacked)
                if found.format == "archive":
                    raise UserError(f"{source} holds another archive. Unpack it and give that one as path.")
            raw = READERS[found.format](found.paths, options)
            if name in CLASS_NAMES and raw.classes == list("0123456789"):
                raw.classes = CLASS_NAMES[name]
            write_prepared(raw, draft, options)
        except UserError as error:
            raise UserError(f"dataset '{name}': {str(error).replace(str(unpacked), str(source))}") from None
        shutil.rmtree(unpacked, ignore_errors=True)
        confirm()
