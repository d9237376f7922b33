"""The records of training, timing and evaluation."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

from pydantic import Field, computed_field

from devicebench.records.base import Record, Stored, stored_as
from devicebench.records.migrations import with_metrics

SIMULATED_CARD = "Simulated GPU"


class Hardware(Record):
    """The machine that a job ran on."""

    host: str
    cpu: str
    threads: int
    """The number of threads in each process."""
    cores: int
    """The cores that the job really had."""
    machine_cores: int | None = None
    """The physical cores that the machine has."""
    gpus: list[str] = []
    driver: str | None = None
    unasked_gpus: int = 0
    """The number of GPUs that the job could see but did not ask for. On a cluster, they may be other jobs'."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def simulated(self) -> bool:
        """Return whether the GPUs are those that the tests simulate, whose speed and rounding are not real."""
        return SIMULATED_CARD in self.gpus

    @property
    def label(self) -> str:
        """Return a description such as "2 x A100 (EPYC 7742, 4 threads)"."""
        cpu = f"{self.cpu}, {self.threads} thread"
        if self.threads != 1:
            cpu += "s"
        if not self.gpus:
            return cpu
        models = [f"{count} x {gpu}".removeprefix("1 x ") for gpu, count in Counter(self.gpus).items()]
        return f"{' + '.join(models)} ({cpu})"


class Noise(Record):
    """The other activity on the machine while a job was timed. A value is None where the system does not tell."""

    core_seconds: float = 0.0
    """The timed seconds, multiplied by the cores that the job could use."""
    other_seconds: float | None = None
    steal_seconds: float | None = None
    throttled_seconds: float | None = None
    other_gpu_processes: int | None = None
    gpu_throttled: bool | None = None


class Scored(Record):
    """A model's quality on the held-out split."""

    test_loss: float | None = None
    test_accuracy: float | None = None
    metrics: dict[str, float] = {}
    """The metrics by name, the loss and the accuracy among them. There are none if training was stopped."""

    @property
    def scores_text(self) -> str:
        return ", ".join(f"test {name} {value:.4g}" for name, value in self.metrics.items())

    def set_metrics(self, metrics: dict[str, float]) -> None:
        """Store the metrics, and copy the loss and the accuracy to their own fields."""
        self.metrics = metrics
        self.test_loss = metrics["loss"]
        accuracy = metrics.get("accuracy")
        if accuracy is not None and 0 <= accuracy <= 1:  # A task file may give it in percent.
            self.test_accuracy = accuracy


class Epoch(Scored):
    """A pass over the training set or, in a run of `steps`, the steps between two evaluations."""

    epoch: int
    """The epoch's number, from 1."""
    seconds: float
    rows: int = stored_as("images")
    """The number of rows that were taken from the training set."""
    items: float = 0
    """The task's units of work in those rows."""
    share: float = 0
    """The share of a whole epoch that was trained. It is below 1 if time ran out, or if the run's last part is
    short."""
    complete: bool
    train_loss: float
    step_losses: dict[int, float] = {}
    """The training loss at every hundredth step of the run."""
    noise: Noise = Noise()


class Difference(Record):
    """The difference between two sets of a model's outputs for the same held-out rows."""

    rows: int = stored_as("images")
    largest: float = stored_as("max_logit_difference")
    changed_predictions: int | None = None
    """The number of rows whose predicted class differs, or None for a task that has no classes."""
    tolerance: float | None = None
    """The largest difference allowed, or None where differences are expected and only reported."""

    @property
    def failed(self) -> bool:
        """Return whether the difference is over the tolerance, or is NaN."""
        if self.tolerance is None:
            return False
        return not self.largest <= self.tolerance


class Score(Scored):
    """The quality of one repeat's checkpoint, as one device scored it."""

    repeat: int
    confusion: list[tuple[int, int, int]] = []
    """The true class, the predicted class and the count, for each pair whose count is not zero."""
    against_trainer: Difference
    """The difference between the checkpoint and the model that the training process held."""
    strict: Difference | None = None
    """The difference between this device, with TF32 off, and the CPU. It is None on the CPU itself."""
    as_trained: Difference
    """The difference between this device, with the run's precision and layout, and the CPU."""


class Evaluation(Stored):
    """The scores that one device gave to the checkpoints of all repeats."""

    scorer: str
    """The device that scored the checkpoints."""
    scores: list[Score]
    latency_seconds: float | None = None
    """The time to predict one row."""
    cut_dependent: list[str] = []
    """The metrics that were left out, since they change with how the test set is cut into batches."""
    inference_items_per_second: float | None = stored_as("inference_images_per_second", default=None)

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        if version == 1:
            return content | {"scores": list(map(with_metrics, content["scores"]))}
        return content


class Failure(Record):
    """A job that failed, with its cause."""

    stage: str
    cause: str
    log: str | None = None
    repeat: int | None = None

    @property
    def text(self) -> str:
        text = f"{self.stage} failed: {self.cause}"
        if self.log:
            text += f" (log: {self.log})"
        return text


class Timing(Stored):
    """A short timing of training on one device in one mode, taken in a process of its own."""

    date: datetime = Field(default_factory=lambda: datetime.now(UTC))
    round: int
    """The timing's number, from 0. One that is taken again has the number of the one that it replaces."""
    hardware: Hardware
    epoch_seconds: float
    """The time that a whole epoch takes at this pace."""
    seconds: float
    """The time for which training was measured."""
    share: float
    """The number of epochs that were measured, which may be a fraction."""
    setup_seconds: float
    wall_seconds: float = 0.0
    """The time from the start of its process to the end, which is what it took of the budget."""
    noises: list[Noise] = []
    watched_seconds: float | None = None
    """The time that `noises` cover, where that is more than `seconds`."""


class Timings(Stored):
    """The short timings of one experiment, by the names of its cells."""

    cells: dict[str, list[Timing]] = {}
    failures: dict[str, Failure] = {}
    finished_for: str | None = None
    """A digest of the settings under which timing finished, such as the margin of error and the budget. No more timings
    are taken unless it changes."""
    extends: str | None = None
    """A digest of the runs after which the timings were taken. They do not count beside any other runs."""
