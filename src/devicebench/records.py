"""What stages write and later stages read.

Released records must open in every later release: add fields with defaults, and raise
FORMAT_VERSION, with a validator that migrates the older form, for any other change.
"""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from devicebench.errors import UserError, brief
from devicebench.files import write_whole

FORMAT_VERSION = 2


def stored_as(name: str, **options: Any) -> Any:
    """A field that keeps, in files, the name that it had when all tasks were image classification."""
    return Field(validation_alias=name, serialization_alias=name, **options)


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings", protected_namespaces=(), populate_by_name=True)


class Stored(Record):
    format_version: int = FORMAT_VERSION

    def write(self, path: Path) -> None:
        write_whole(path, self.model_dump_json(indent=1, by_alias=True) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer devicebench. Upgrade to open it.")
            return cls.model_validate(content)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({brief(error)}). Delete it and run again.") from None


class Manifest(Stored):
    """A rule's output that stands for an entry in the cache."""

    entry: str


class DatasetInfo(Stored):
    """Of prepared images or, with no classes and no sizes, of what a task file's `data` returns."""

    classes: list[str] = []
    label_numbers: list[int] = []
    """Each class's number in the original files, where those skip some, as labels that start at 1 do."""
    height: int = 0
    width: int = 0
    channels: int = 0
    train_count: int
    test_count: int
    checksum: str
    """SHA-256 over the prepared images and labels, whatever files they came from. For a task file, of the counts."""
    decode_images_per_second: float | None = None
    """How fast one core decodes and resizes the original image files."""
    skipped: int = 0
    duplicates: int = 0
    """Test images that are also training images."""
    notes: list[str] = []
    cautions: list[str] = []
    """Notes that belong on the report's first screen."""

    @property
    def warnings(self) -> list[str]:
        counts = {
            "Unreadable images that were skipped: {:,}.": self.skipped,
            "Test images that are identical to training images, and flatter the accuracy: {:,}.": self.duplicates,
        }
        return [text.format(count) for text, count in counts.items() if count] + self.cautions


class ModelCheck(Stored):
    parameters: int
    forward_flops_per_item: float = stored_as("forward_flops_per_image")
    """An item is the task's unit of work, such as an image or a token."""
    train_flops_per_item: float = stored_as("train_flops_per_image")
    ends_in_softmax: bool = False
    has_dropout: bool = False
    has_batch_norm: bool = False
    has_unused_parameters: bool = False
    has_convolutions: bool = True
    trains_on_one_row: bool = stored_as("trains_on_one_image", default=True)
    fixed_shapes: bool = True
    """Batches of as many rows hold tensors of the same shapes, and nothing else."""
    random_in_evaluation: bool = False
    """As a VAE is. Evaluation is seeded, but kinds of device draw differently."""
    data_signature: list[float] = []
    """Sums over a few items, by which a job knows that it has the data that was checked."""
    draws_on_host: bool = False
    """The loss draws Python's or NumPy's random numbers, or changes a Python value. A trace would freeze either."""
    cuda_problem: str | None = None
    unfollowed_imports: list[str] = []
    task_functions: dict[str, list[str]] = {}
    """Those that a task file defines, each with the names of the arguments that it is given by keyword."""
    notes: list[str] = []
    """What was guessed or adapted, such as a last layer that was replaced."""
    cautions: list[str] = []
    """Further warnings."""

    @property
    def warnings(self) -> list[str]:
        found = []
        if self.ends_in_softmax:
            found.append(
                "The model ends in softmax or a sigmoid, which cross-entropy applies again, so it learns slowly. "
                "Return the scores from before it."
            )
        if self.cuda_problem:
            found.append(self.cuda_problem)
        if self.unfollowed_imports:
            found.append(
                f"Editing {', '.join(self.unfollowed_imports)} will not retrain this model, which imports it in a way "
                "that cannot be followed. Put it beside the model's file, and use a plain import."
            )
        return found + self.cautions


class Plan(Stored):
    techniques: list[str] = []
    dropped: dict[str, str] = {}
    """Why each technique that was considered is not used."""
    pinned: bool = False
    tune_seconds: float = 0.0


class Hardware(Record):
    host: str
    cpu: str
    threads: int
    """Per process."""
    cores: int
    """The cores that the job really had."""
    gpus: list[str] = []
    driver: str | None = None

    @property
    def label(self) -> str:
        threads = f"{self.cpu}, {self.threads} thread{'s' * (self.threads != 1)}"
        if not self.gpus:
            return threads
        models = [f"{self.gpus.count(gpu)} x {gpu}".removeprefix("1 x ") for gpu in dict.fromkeys(self.gpus)]
        return f"{' + '.join(models)} ({threads})"


class Noise(Record):
    """What else went on during timed epochs. None where the system does not tell."""

    core_seconds: float = 0.0
    """Timed seconds times the cores that the job could use."""
    other_seconds: float | None = None
    steal_seconds: float | None = None
    throttled_seconds: float | None = None
    other_gpu_processes: int | None = None
    gpu_throttled: bool | None = None


class Scored(Record):
    """Quality on the held-out split."""

    test_loss: float | None = None
    test_accuracy: float | None = None
    metrics: dict[str, float] = {}
    """Every metric by name, the loss and the accuracy among them. Empty if training was stopped."""

    @property
    def scores_text(self) -> str:
        return ", ".join(f"test {name} {value:.4g}" for name, value in self.metrics.items())

    def set_metrics(self, metrics: dict[str, float]) -> None:
        self.metrics, self.test_loss = metrics, metrics["loss"]
        if 0 <= metrics.get("accuracy", -1) <= 1:  # A task file may give it in percent.
            self.test_accuracy = metrics["accuracy"]

    @model_validator(mode="after")
    def _from_format_1(self) -> Self:
        if not self.metrics:
            known = {"loss": self.test_loss, "accuracy": self.test_accuracy}
            self.metrics = {name: value for name, value in known.items() if value is not None}
        return self


class Epoch(Scored):
    """A pass over the training set or, in a run of `steps`, a stretch of `evaluate_every` steps."""

    epoch: int
    """Counts from 1."""
    seconds: float
    rows: int = stored_as("images")
    """Taken from the training set."""
    items: float = 0
    """The task's units of work in those rows."""
    share: float = 0
    """Of a whole epoch. Below 1 if time ran out, or in a last stretch that is short."""
    complete: bool
    train_loss: float
    step_losses: dict[int, float] = {}
    """The training loss at every hundredth step of the run."""
    noise: Noise = Noise()


class Run(Stored):
    date: datetime = Field(default_factory=lambda: datetime.now(UTC))
    experiment: str
    device: str
    mode: str
    fingerprint: str
    repeat: int
    seed: int
    status: Literal["ok", "timed"]
    settings: dict[str, Any]
    hardware: Hardware
    versions: dict[str, str]
    image: str | None = None
    dataset: DatasetInfo
    model: ModelCheck
    plan: Plan | None = None
    unit: str = "images"
    """What an item is, in the plural."""
    setup_seconds: float
    planned_epochs: float = 0
    """The sum of the epochs' shares, if nothing stops the run."""
    epochs: list[Epoch]
    resumed_after: list[int] = []
    """The epochs after which the run was interrupted."""
    phase_seconds: dict[str, float] = {}
    """One step's phases, from an instrumented pass outside the timed epochs."""
    peak_memory_bytes: int | None = None

    @model_validator(mode="after")
    def _from_format_1(self) -> Self:
        self.planned_epochs = self.planned_epochs or self.settings["experiment"]["epochs"] or 0
        for epoch in self.epochs:
            if not epoch.share:
                epoch.items, epoch.share = epoch.rows, epoch.rows / self.dataset.train_count
        return self


class Difference(Record):
    """Two sets of a model's outputs for the same held-out rows."""

    rows: int = stored_as("images")
    largest: float = stored_as("max_logit_difference")
    changed_predictions: int | None = None
    """None for a task that has no classes."""
    tolerance: float | None = None
    """None where differences are expected and only reported."""

    @property
    def failed(self) -> bool:
        return self.tolerance is not None and not self.largest <= self.tolerance


class Score(Scored):
    repeat: int
    confusion: list[tuple[int, int, int]] = []
    """True class, predicted class and count, where the count is not zero."""
    against_trainer: Difference
    """The checkpoint against the model that the training process held."""
    strict: Difference | None = None
    """This device, with TF32 off, against the CPU. None on the CPU itself."""
    as_trained: Difference
    """This device, with the run's precision and layout, against the CPU."""


class Evaluation(Stored):
    scorer: str
    """The device that scored the checkpoints."""
    scores: list[Score]
    latency_seconds: float | None = None
    """For one row."""
    inference_items_per_second: float | None = stored_as("inference_images_per_second", default=None)


class SweepPoint(Record):
    size: int
    seconds: float
    seconds_with_transfer: float


class Probe(Stored):
    hardware: Hardware
    context_seconds: float | None
    upload_seconds: float | None
    download_seconds: float | None
    first_call_seconds: float
    warm_call_seconds: float
    unsynchronised_seconds: float
    norm: float
    true_norm: float
    relative_error: float
    sweep: list[SweepPoint]
    ceiling_flops: dict[str, float]
    """The best FLOP/s seen on one unit of the device, by precision."""


class Failure(Record):
    stage: str
    cause: str
    log: str | None = None
    repeat: int | None = None

    @property
    def text(self) -> str:
        return f"{self.stage} failed: {self.cause}" + (f" (log: {self.log})" if self.log else "")


class Timing(Stored):
    """A short stretch of a cell's training, in a process of its own."""

    date: datetime = Field(default_factory=lambda: datetime.now(UTC))
    round: int
    """Counts from 0. A retake has the number of the timing that it replaces."""
    hardware: Hardware
    epoch_seconds: float
    """What a whole epoch takes at this pace."""
    seconds: float
    share: float
    """These two say what was measured: for how long, and how many epochs."""
    setup_seconds: float
    wall_seconds: float = 0.0
    """From the start of its process to the end, which is what it took of the budget."""
    noises: list[Noise] = []


class Timings(Stored):
    """Of one experiment, by the names of its cells."""

    cells: dict[str, list[Timing]] = {}
    failures: dict[str, Failure] = {}
    finished_for: str | None = None
    """The aim for which no more are to be taken."""


class CellResults(Record):
    experiment: str
    device: str
    mode: str
    folder: str
    runs: list[Run] = []
    evaluations: list[Evaluation] = []
    """Unless the cell failed, its own device's comes first."""
    failures: list[Failure] = []
    parity_failures: list[Failure] = []
    """Scoring on another device that failed, which is no fault of this cell."""
    timings: list[Timing] = []
    timing_failure: Failure | None = None
    """It ends the experiment's timings, and fails no cell."""
    source: str | None = None
    """In a comparison of several studies, the label of its own. Only cells of one study share their rounds."""


class DeviceResults(Record):
    kind: str
    count: int = 1
    parallel: str | None = None
    price_per_hour: float | None = None
    probe: Probe | None = None
    probe_failure: Failure | None = None


class Target(Record):
    metric: str
    relation: Literal["<=", ">="]
    value: float

    def is_met(self, metrics: dict[str, float]) -> bool:
        if self.metric not in metrics:
            return False
        return metrics[self.metric] <= self.value if self.relation == "<=" else metrics[self.metric] >= self.value


class ExperimentResults(Record):
    recipe: dict[str, Any]
    dataset: str | None
    """None for a task file."""
    target_accuracy: float | None = None
    target: Target | None = None
    """Whichever way the study wrote it."""

    @model_validator(mode="after")
    def _accuracy_as_target(self) -> Self:
        if self.target_accuracy and not self.target:
            self.target = Target(metric="accuracy", relation=">=", value=self.target_accuracy)
        return self


class Results(Stored):
    """A whole study's records: all that reports and comparisons read."""

    date: datetime = Field(default_factory=lambda: datetime.now(UTC))
    config: dict[str, Any]
    notes: list[str] = []
    devices: dict[str, DeviceResults]
    experiments: dict[str, ExperimentResults]
    cells: list[CellResults]
    reference: tuple[str, str | None] | None = None
    """A device, and perhaps a mode, to use as the reference in place of the first cell."""
    margin_of_error: float | None = None
    """None in a comparison of several studies, and in results from before there were timings."""
    timing_budget: float = 0.0
    on_cluster: bool = False
