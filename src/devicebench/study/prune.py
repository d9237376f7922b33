"""Deleting the results that a study no longer names."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from devicebench.study.layout import log_of
from devicebench.study.model import Study

KEY = "[0-9a-f]" * 12
# Only what we wrote can match, so a user's own files in the results folder are safe.
OURS = [
    f"runs/*/*/*/{KEY}",
    f"runs/*/*/*/{KEY}/evaluations/*/{KEY}.*",
    f"checks/*/{KEY}.*",
    f"probes/*/{KEY}.*",
    f"data/*/*-{KEY}.*",
    f"image/{KEY}.*",
    f"frozen/study-{KEY}.json",
    f"frozen/code-{KEY}",
]


def prune(study: Study) -> list[Path]:
    """Also keeps what the same settings named when they last ran.

    Otherwise `prune` with other --cores, or without --use-singularity, would delete everything.
    """
    root = study.results
    reported = [study.layout.frozen(stamp.name[-12:]) for stamp in study.layout.report.glob(f".study-{KEY}")]
    earlier = [Study.read(path) for path in reported if path.exists()]
    named = _named(study).union(*(_named(other) for other in earlier if other.config == study.config))
    repeats = [path for path in root.glob(f"runs/*/*/*/{KEY}/*") if re.fullmatch(r"\d+", path.name)]
    removed = []
    for path in sorted({path for pattern in OURS for path in root.glob(pattern)} | set(repeats)):
        if path not in named and path.exists():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            removed.append(path)
            with suppress(OSError):
                for parent in path.relative_to(root).parents[:-1]:
                    (root / parent).rmdir()
    return removed


def _named(study: Study) -> set[Path]:
    layout = study.layout
    records = [
        *map(study.check, study.experiments),
        *map(study.probed, study.devices),
        *map(study.fetched, study.datasets),
        *map(study.prepared, study.datasets),
        *(path for cell in study.cells for path in study.evaluations(cell).values()),
        *([layout.image(study.image.key)] if study.image else []),
    ]
    folders = [path for cell in study.cells for path in (layout.cell(cell.folder), *study.runs(cell))]
    return {*records, *map(log_of, records), *folders, layout.frozen(study.key), layout.code(study.code)}
