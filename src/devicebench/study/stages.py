"""The table of stages. A job's inputs, what the report waits for, and what `prune` spares all follow from it.

A new stage is a row here, with its code, a script in scripts/ and a rule in workflow/rules/ that bear its name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from devicebench.study.layout import COMMAND_RECORD, RUN_OUTPUTS, RUN_RECORD, Layout, output_of
from devicebench.study.model import Cell, Study

PATTERNS = Layout(Path())
"""The layout that gives paths relative to the results folder."""
CELL = "{experiment}/{device}/{mode}/{fingerprint}"


class Scope(Enum):
    """The thing that one job of a stage is about."""

    STUDY = auto()
    DATASET = auto()
    EXPERIMENT = auto()
    DEVICE = auto()
    CELL = auto()


@dataclass(frozen=True)
class Stage:
    scope: Scope
    pattern: Path
    """The path of a job's record under the results, with Snakemake's wildcards."""
    records: Callable[[Study, Any], list[Path]]
    """A function that returns the records that the study asks for, given a name of the stage's scope or a cell."""
    needs: tuple[str, ...] = ()
    """The earlier stages whose records a job reads. Only their presence matters, never their age."""
    other_patterns: tuple[Path, ...] = ()
    other_files: Callable[[Study], list[Path]] = lambda study: []
    """A function that returns the files of `other_patterns` that the study still names. They are no rule's outputs."""
    is_reported: bool = False
    """True if the report waits for its records."""
    measures: bool = True
    """True if its jobs run torch, and if running one again replaces a figure."""
    speaks: bool = False
    """True if the terminal shows all that its jobs print, since that says what was guessed."""

    def subjects(self, study: Study) -> list[Any]:
        by_scope: dict[Scope, Any] = {
            Scope.STUDY: [None],
            Scope.DATASET: study.datasets,
            Scope.EXPERIMENT: study.experiments,
            Scope.DEVICE: study.devices,
            Scope.CELL: study.cells,
        }
        return list(by_scope[self.scope])

    def all_records(self, study: Study) -> list[Path]:
        found = []
        for subject in self.subjects(study):
            found += self.records(study, subject)
        return found

    def records_behind(self, study: Study, subject: "Subject") -> list[Path]:
        """Return this stage's records that a later job about `subject` builds on."""
        if subject == Subject():
            return self.all_records(study)
        if self.scope is Scope.STUDY:
            return self.records(study, None)
        own_subject = getattr(subject, self.scope.name.lower())
        if own_subject is None:
            return []
        return self.records(study, own_subject)


@dataclass(frozen=True)
class Subject:
    """The parts of a study that one job is about. A job about the whole study names none."""

    dataset: str | None = None
    experiment: str | None = None
    device: str | None = None
    cell: Cell | None = None

    @classmethod
    def of_cell(cls, study: Study, cell: Cell) -> "Subject":
        return cls(study.experiments[cell.experiment].settings.dataset, cell.experiment, cell.device, cell)

    @classmethod
    def of_wildcards(cls, study: Study, wildcards: dict[str, str]) -> "Subject":
        if "mode" in wildcards:
            return cls.of_cell(study, study.cell("{experiment}/{device}/{mode}".format(**wildcards)))
        if "experiment" in wildcards:
            experiment = wildcards["experiment"]
            return cls(study.experiments[experiment].settings.dataset, experiment)
        if "dataset" in wildcards:
            dataset = wildcards["dataset"]
            return cls(dataset, study.datasets[dataset].sized_for)
        return cls(device=wildcards.get("device"))


def _only_if(is_wanted: object, record: Path) -> list[Path]:
    return [record] if is_wanted else []


def _image(study: Study, _: None) -> list[Path]:
    if not study.image:
        return []
    return [study.layout.image(study.image.key)]


def _packages(study: Study) -> list[Path]:
    if not study.image:
        return []
    return [study.layout.packages(study.image.key), study.layout.packages_lock(study.image.key)]


def _check(study: Study, name: str) -> list[Path]:
    """Return none for a model that is only forecast, which may be too large to be built here."""
    return _only_if(not study.is_command(name) and not study.is_only_forecast(name), study.check(name))


def _input_records(study: Study) -> list[Path]:
    found = []
    for name, spec in study.experiments.items():
        found += [study.layout.inputs(name, key) for key in spec.input_keys]
    return found


def _runs(study: Study, cell: Cell) -> list[Path]:
    """Return the checkpoints too, so that a run that has lost one is trained again."""
    if study.is_command(cell.experiment):
        return []
    found = []
    for folder in study.runs(cell):
        found += [folder / name for name in RUN_OUTPUTS]
    return found


def _command_runs(study: Study, cell: Cell) -> list[Path]:
    if not study.is_command(cell.experiment):
        return []
    return [folder / COMMAND_RECORD for folder in study.runs(cell)]


def _sweep(study: Study, cell: Cell) -> list[Path]:
    record = study.sweep(cell)
    return [record] if record else []


def _timings_done(study: Study, _: None) -> list[Path]:
    if not study.timing:
        return []
    return [study.layout.timed(study.timing.key)]


CHECKED = ("image", "weights", "prepare", "check")
STAGES = {
    "image": Stage(
        Scope.STUDY,
        PATTERNS.image("{key}"),
        _image,
        other_patterns=(PATTERNS.packages("{key}"), PATTERNS.packages_lock("{key}")),
        other_files=_packages,
        measures=False,
    ),
    "fetch": Stage(
        Scope.DATASET,
        PATTERNS.fetched("{dataset}", "{key}"),
        lambda study, name: _only_if(study.datasets[name].downloads, study.fetched(name)),
        measures=False,
    ),
    "weights": Stage(
        Scope.EXPERIMENT,
        PATTERNS.fetched_weights("{experiment}", "{key}"),
        lambda study, name: _only_if(study.experiments[name].published, study.fetched_weights(name)),
        needs=("image",),
        other_patterns=(PATTERNS.pin("{experiment}", "{key}"),),
        other_files=lambda study: [study.pin(name) for name in study.experiments],
        measures=False,
        speaks=True,
    ),
    "prepare": Stage(
        Scope.DATASET,
        PATTERNS.prepared("{dataset}", "{key}"),
        lambda study, name: [study.prepared(name)],
        needs=("image", "fetch", "weights"),
        measures=False,
        speaks=True,
    ),
    "check": Stage(
        Scope.EXPERIMENT,
        PATTERNS.check("{experiment}", "{key}"),
        _check,
        needs=("image", "weights", "prepare"),
        other_patterns=(PATTERNS.inputs("{experiment}", "{key}"),),
        other_files=_input_records,
        speaks=True,
    ),
    # It needs no check, which builds the model for real, so that a model too large for this machine gets its answer.
    "forecast": Stage(
        Scope.EXPERIMENT,
        PATTERNS.trace("{experiment}", "{key}"),
        lambda study, name: _only_if(study.experiments[name].trace_key, study.trace(name)),
        needs=("image", "weights", "prepare"),
        other_patterns=(PATTERNS.trace("{experiment}", "{key}").with_suffix(".txt"),),
        other_files=lambda study: [output_of(study.trace(name)) for name in study.experiments],
        is_reported=True,
    ),
    "tune": Stage(
        Scope.CELL,
        PATTERNS.plan(CELL),
        lambda study, cell: _only_if(cell.is_tuned, study.layout.plan(cell.folder)),
        needs=CHECKED,
    ),
    "train": Stage(
        Scope.CELL, PATTERNS.run(CELL, "{repeat}") / RUN_RECORD, _runs, needs=(*CHECKED, "tune"), is_reported=True
    ),
    # It follows the forecast, which is the answer where the script cannot do without a card.
    "time_command": Stage(
        Scope.CELL,
        PATTERNS.run(CELL, "{repeat}") / COMMAND_RECORD,
        _command_runs,
        needs=("image", "forecast"),
        is_reported=True,
        speaks=True,
    ),
    "evaluate": Stage(
        Scope.CELL,
        PATTERNS.evaluation(CELL, "{scorer}", "{key}"),
        lambda study, cell: list(study.evaluations(cell).values()),
        needs=CHECKED,
        is_reported=True,
    ),
    # A sweep needs no run, so it also answers where training runs out of memory.
    "sweep": Stage(Scope.CELL, PATTERNS.sweep(CELL, "{key}"), _sweep, needs=(*CHECKED, "tune"), is_reported=True),
    "inference": Stage(
        Scope.CELL, PATTERNS.inference(CELL, "{key}", "{round}"), Study.inference, needs=CHECKED, is_reported=True
    ),
    "probe": Stage(
        Scope.DEVICE,
        PATTERNS.probe("{device}", "{key}"),
        lambda study, name: _only_if(study.probe, study.probed(name)),
        needs=("image",),
        is_reported=True,
    ),
    # The experiments' timings are no outputs, which Snakemake would delete: a later job goes on from them.
    "timing": Stage(
        Scope.STUDY,
        PATTERNS.timed("{key}"),
        _timings_done,
        needs=(*CHECKED, "tune", "train", "evaluate"),
        other_patterns=(PATTERNS.timings("{experiment}", "{key}"),),
        other_files=lambda study: [study.timings(name) for name in study.experiments],
        is_reported=True,
    ),
}


def timed_files(study: Study, cell: Cell) -> tuple[str, list[str]]:
    """Return the stage that measures a cell, and the files that it leaves for each repeat, with its record first."""
    if study.is_command(cell.experiment):
        return "time_command", [COMMAND_RECORD]
    return "train", list(dict.fromkeys([RUN_RECORD, *RUN_OUTPUTS]))


def stages_before(name: str) -> list[str]:
    """Return all that a stage needs, directly or not, in the order of the table."""
    needed = set(STAGES[name].needs)
    for earlier in reversed(STAGES):
        if earlier in needed:
            needed.update(STAGES[earlier].needs)
    return [earlier for earlier in STAGES if earlier in needed]
