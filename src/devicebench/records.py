"""What stages write and later stages read.

Released records must open in every later release: add fields with defaults, and raise
FORMAT_VERSION, with a migration in `Stored.read`, for any other change.
"""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from devicebench.errors import UserError, brief
from devicebench.files import write_whole

FORMAT_VERSION = 1


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings", protected_namespaces=())


class Stored(Record):
    format_version: int = FORMAT_VERSION

    def write(self, path: Path) -> None:
        write_whole(path, self.model_dump_json(indent=1) + "\n")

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
    classes: list[str]
    height: int
    width: int
    channels: int
    train_count: int
    test_count: int
    checksum: str
    """SHA-256 over the prepared images and labels, whatever files they came from."""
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
    forward_flops_per_image: float
    train_flops_per_image: float
    ends_in_softmax: bool = False
    has_dropout: bool = False
    has_batch_norm: bool = False
    has_unused_parameters: bool = False
    trains_on_one_image: bool = True
    draws_on_host: bool = False
    """The forward pass uses Python's or NumPy's random numbers, which tracing would freeze."""
    cuda_problem: str | None = None
    unfollowed_imports: list[str] = []

    @property
    def warnings(self) -> list[str]:
        softmax = (
            "The model ends in softmax, which cross-entropy applies again, so it learns slowly. "
            "Return the scores from before the softmax."
        )
        unfollowed = (
            f"Editing {', '.join(self.unfollowed_imports)} will not retrain this model, which imports it in a way "
            "that cannot be followed. Put it beside the model's file, and use a plain import."
        )
        found = [self.ends_in_softmax and softmax, self.cuda_problem, self.unfollowed_imports and unfollowed]
        return [text for text in found if isinstance(text, str)]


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


class Epoch(Record):
    epoch: int
    """Counts from 1."""
    seconds: float
    images: int
    complete: bool
    train_loss: float
    step_losses: dict[int, float] = {}
    """The training loss at every hundredth step of the run."""
    test_loss: float | None = None
    test_accuracy: float | None = None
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
    setup_seconds: float
    epochs: list[Epoch]
    resumed_after: list[int] = []
    """The epochs after which the run was interrupted."""
    phase_seconds: dict[str, float] = {}
    """One step's phases, from an instrumented pass outside the timed epochs."""
    peak_memory_bytes: int | None = None


class Difference(Record):
    """Two sets of logits for the same images."""

    images: int
    max_logit_difference: float
    changed_predictions: int
    tolerance: float | None = None
    """None where differences are expected and only reported."""

    @property
    def failed(self) -> bool:
        return self.tolerance is not None and not self.max_logit_difference <= self.tolerance


class Score(Record):
    repeat: int
    test_loss: float | None = None
    test_accuracy: float | None = None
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
    inference_images_per_second: float | None = None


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


class DeviceResults(Record):
    kind: str
    count: int = 1
    parallel: str | None = None
    price_per_hour: float | None = None
    probe: Probe | None = None
    probe_failure: Failure | None = None


class ExperimentResults(Record):
    recipe: dict[str, Any]
    dataset: str
    target_accuracy: float | None = None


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
