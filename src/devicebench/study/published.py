"""Published weights: where their libraries keep them, and which of them an experiment's runs started from.

Fingerprints are made before anything is fetched. So the first fetch pins its revisions under the results, and
a fingerprint holds the revisions only once they depart from that pin.
"""

import os
from pathlib import Path
from typing import Self

from devicebench.config.experiment import Normalize
from devicebench.data.listing import ANY_SUFFIX, content_digest
from devicebench.files import absolute
from devicebench.records import Record, Stored

Revisions = dict[str, str]
"""By a file's place in the caches: the commit that a Hugging Face branch names, or a checkpoint's digest."""


class ExpectedInput(Record):
    size: tuple[int, int]
    normalize: Normalize

    def normalize_for(self, channels: int) -> Normalize:
        if channels == len(self.normalize.mean):
            return self.normalize
        mean, std = (round(sum(values) / len(values), 4) for values in (self.normalize.mean, self.normalize.std))
        return Normalize(mean=[mean], std=[std])


class Pin(Stored):
    first: Revisions
    latest: Revisions
    expects: ExpectedInput | None = None
    """Of a model with `pretrained: true`."""


class FetchedWeights(Stored):
    """A rule's output that stands for entries in the libraries' caches."""

    entries: list[Path]


class Caches(Record):
    """The libraries' own folders, so that what a user has downloaded, and their login, serve here too."""

    hugging_face: Path
    hub: Path
    torch: Path
    ours: Path

    @classmethod
    def here(cls, ours: Path) -> Self:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        hugging_face = absolute(os.environ.get("HF_HOME") or f"{home}/huggingface")
        hub = absolute(os.environ.get("HF_HUB_CACHE") or str(hugging_face / "hub"))
        torch = absolute(os.environ.get("TORCH_HOME") or f"{home}/torch")
        return cls(hugging_face=hugging_face, hub=hub, torch=torch, ours=ours)

    @property
    def variables(self) -> dict[str, Path]:
        return {"HF_HOME": self.hugging_face, "HF_HUB_CACHE": self.hub, "TORCH_HOME": self.torch}

    @property
    def _checkpoints(self) -> Path:
        return self.torch / "hub" / "checkpoints"

    def revision(self, source: str) -> str | None:
        """None if the caches do not hold it."""
        if "/refs/" in source:
            return (self.hub / source).read_text().strip() if (self.hub / source).is_file() else None
        checkpoint = self._checkpoints / source
        return content_digest([checkpoint], self.ours, ANY_SUFFIX) if checkpoint.is_file() else None

    def revisions_among(self, files: set[Path]) -> Revisions:
        in_hub = [file.relative_to(self.hub) for file in files if file.is_relative_to(self.hub)]
        sources = [file.as_posix() for file in in_hub if file.parts[1:2] == ("refs",)]
        sources += [file.name for file in files if file.parent == self._checkpoints]
        return {source: revision for source in sorted(sources) if (revision := self.revision(source))}

    def entries_among(self, files: set[Path]) -> list[Path]:
        entries = {file for file in files if file.parent == self._checkpoints}
        repositories = {folder for file in files for folder in file.parents if folder.parent == self.hub}
        entries |= {entry for folder in repositories for entry in folder.glob("snapshots/*/*")}
        return sorted(entry for entry in entries if entry.exists())

    def present(self, last_seen: Revisions) -> Revisions:
        """What has been cleared away counts as unchanged."""
        return {source: self.revision(source) or revision for source, revision in last_seen.items()}


class Published(Record):
    """Of an experiment that may download weights."""

    key: str
    """A digest of all that decides what it asks for."""
    caches: Caches
    departure: Revisions | None = None
    """The present revisions, if they are not the first."""

    def revisions(self, pin: Pin) -> Revisions:
        """Those that this study's fingerprints stand for."""
        return pin.first if self.departure is None else self.departure


def find_published(key: str, pin_file: Path, cache: Path) -> Published:
    published = Published(key=key, caches=Caches.here(cache))
    if pin_file.exists():
        pin = Pin.read(pin_file)
        if (present := published.caches.present(pin.latest)) != pin.first:
            published.departure = present
    return published
