"""A resolved study: all that its jobs may know, and where each of their files goes."""

from functools import cached_property
from pathlib import Path
from typing import Any

from devicebench.config.cards import Card
from devicebench.config.dataset import Dataset
from devicebench.config.experiment import Experiment
from devicebench.config.price_table import PRICE_TABLE
from devicebench.config.settings import Container, Device
from devicebench.errors import UserError, suggest
from devicebench.files import digest
from devicebench.records import Manifest, Record, Stored
from devicebench.redaction import masked
from devicebench.study.layout import Layout
from devicebench.study.places import Places
from devicebench.study.published import ExpectedInput, Pin, Published, Revisions

LEAST_INFERENCE_ROUNDS = 3
"""The fewest processes that serve a model. Fewer would give no useful interval."""
NO_KEY = "none"
"""The key of a file that no job of this study writes."""


class DatasetSpec(Record):
    options: Dataset
    source: Path
    """The user's files or, for a download, their entry in the cache."""
    downloads: bool
    content: str
    """A digest of the original files."""
    key: str
    """A digest of all that decides the prepared data."""
    link_targets: tuple[Path, ...] = ()
    """The folders that its symbolic links lead to, if a container must be shown them."""
    original: str | None = None
    """The dataset of which this is a copy at another size."""
    sized_for: str | None = None
    """The experiment whose pretrained weights decide that size."""


class ExperimentSpec(Record):
    settings: Experiment
    """The settings, with absolute paths and the dataset's own spelling."""
    recipe: dict[str, Any]
    """The training settings with digests in place of paths, so that they are the same on every machine."""
    check_key: str
    input_keys: tuple[str, ...] = (NO_KEY,)
    """The keys of the records that lead to that of its present inputs, which comes last."""
    trace_key: str | None = None
    """The key of its traced step, if it gets forecasts."""
    names_optimizer: bool = False
    reads: tuple[Path, ...] = ()
    """The files and folders that the study names for it, besides code and prepared datasets."""
    versions: dict[str, str] = {}
    """The versions of the packages that it uses. In container mode the image stands for them."""
    published: Published | None = None


class DeviceSpec(Record):
    settings: Device
    """The settings, with the threads, the time limit and the cluster request filled in."""
    identity: dict[str, Any]
    probe_key: str


class ImageSpec(Record):
    settings: Container
    key: str
    path: Path
    label: str
    """The name by which records say that they ran in it."""


class Cell(Record):
    """One experiment on one device in one mode."""

    experiment: str
    device: str
    mode: str
    fingerprint: str
    evaluations: dict[str, str] = {}
    """The key of each evaluation by the device that scores it, the cell's own first."""
    sweep: str | None = None
    """The key of its sweep, if it has one."""
    inference: str | None = None
    """The key of its inference, if it has one."""

    @property
    def name(self) -> str:
        return f"{self.experiment}/{self.device}/{self.mode}"

    @property
    def folder(self) -> str:
        return f"{self.name}/{self.fingerprint}"

    @property
    def is_tuned(self) -> bool:
        return self.mode != "baseline"


class TimingSpec(Record):
    budget_seconds: float
    most_timings: int | None = None
    keys: dict[str, str]
    """A digest of each experiment's cells and of the code that times them. Only timings with this key count."""
    aims: dict[str, str]
    """A digest of all that decides how many timings each experiment gets."""

    @property
    def key(self) -> str:
        return digest(self.aims)


class Study(Stored):
    files: list[str] = []
    """The study files, by their paths from the results folder."""
    config: dict[str, Any]
    """The study file with its defaults filled in."""
    results: Path
    """The results folder, as a relative path if it lies in the working directory."""
    cache: Path
    code: str
    """A digest of all our code."""
    stage_code: dict[str, str] = {}
    """A digest of the code that each stage's script imports."""
    on_cluster: bool
    repeats: int
    seed: int
    probe: bool
    image: ImageSpec | None
    devices: dict[str, DeviceSpec]
    datasets: dict[str, DatasetSpec]
    experiments: dict[str, ExperimentSpec]
    cells: list[Cell]
    notes: list[str]
    cards: list[Card] = []
    """The cards to forecast, besides those that the study measures."""
    forecasts_rented_cards: bool = False
    timing: TimingSpec | None = None
    """The keys of the short timings, if the study takes any."""

    @property
    def possible_cards(self) -> list[Card]:
        """Return the listed cards, and those among which the rented ones are chosen."""
        return [*self.cards, *map(Card.model_validate, PRICE_TABLE if self.forecasts_rented_cards else [])]

    @property
    def is_private(self) -> bool:
        """Return whether it holds a secret. Jobs read their secrets from its stored copy."""
        return bool(masked(self.config) != self.config)

    @cached_property
    def key(self) -> str:
        return digest(self.model_dump(mode="json"), list(self.devices), list(self.experiments))

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.results)

    @cached_property
    def _cells_by_name(self) -> dict[str, Cell]:
        return {cell.name: cell for cell in self.cells}

    def cell(self, name: str) -> Cell:
        if name not in self._cells_by_name:
            raise UserError(f"the study does not run '{name}'. {suggest(name, self._cells_by_name)}")
        return self._cells_by_name[name]

    def image_digest(self) -> str | None:
        """Return the digest of the image's file, once its job has run."""
        if not self.image:
            return None
        return Manifest.read(self.layout.image(self.image.key)).content

    def original_name(self, dataset: str) -> str:
        return self.datasets[dataset].original or dataset

    def chosen_size(self, dataset: str) -> tuple[int, int] | None:
        """Return the size that pretrained weights ask of a dataset that sets none, once they are fetched."""
        experiment = self.datasets[dataset].sized_for
        if not experiment:
            return None
        expected = self.expected_input(experiment)
        return expected.size if expected else None

    def prepared_entry(self, dataset: str) -> Path:
        """Return the dataset's folder in the cache. Models that expect the same size share one."""
        name = self.datasets[dataset].key
        if self.datasets[dataset].sized_for:
            height, width = self.chosen_size(dataset) or ("?", "?")
            name += f"-{height}x{width}"
        return self.cache / "prepared" / name

    def fetched(self, dataset: str) -> Path:
        return self.layout.fetched(self.original_name(dataset), self.datasets[dataset].content)

    def fetched_weights(self, experiment: str) -> Path:
        published = self.experiments[experiment].published
        if not published:
            return self.layout.fetched_weights(experiment, NO_KEY)
        key = digest(published.key, published.departure, self.is_only_forecast(experiment))
        return self.layout.fetched_weights(experiment, key)

    def is_only_forecast(self, experiment: str) -> bool:
        return all(cell.experiment != experiment for cell in self.cells)

    def weights_caches(self) -> dict[str, Path]:
        """Return the libraries' caches by the variable that names each, if any experiment downloads weights."""
        for spec in self.experiments.values():
            if spec.published:
                return spec.published.caches.variables
        return {}

    def pin(self, experiment: str) -> Path:
        published = self.experiments[experiment].published
        return self.layout.pin(experiment, published.key if published else NO_KEY)

    def pinned(self, experiment: str) -> Pin | None:
        if not self.pin(experiment).exists():
            return None
        return Pin.read(self.pin(experiment))

    def needs_no_weights(self, experiment: str) -> bool:
        """Return whether it is only forecast, and no earlier run has pinned its weights."""
        pin = self.pinned(experiment)
        return self.is_only_forecast(experiment) and (pin is None or pin.is_for_forecasts)

    def expected_input(self, experiment: str) -> ExpectedInput | None:
        pin = self.pinned(experiment)
        return pin.expects if pin else None

    def revisions(self, experiment: str) -> Revisions:
        """Return the revisions of the published weights that its runs start from, once they are fetched."""
        published = self.experiments[experiment].published
        pin = self.pinned(experiment)
        if not published or not pin:
            return {}
        return published.revisions(pin)

    def prepared(self, dataset: str) -> Path:
        return self.layout.prepared(dataset, self.datasets[dataset].key)

    def check(self, experiment: str) -> Path:
        return self.layout.check(experiment, self.experiments[experiment].check_key)

    def trace(self, experiment: str) -> Path:
        return self.layout.trace(experiment, self.experiments[experiment].trace_key or NO_KEY)

    def inputs(self, experiment: str) -> Path:
        return self.layout.inputs(experiment, self.experiments[experiment].input_keys[-1])

    def places(self, experiment: str) -> Places:
        return Places.of(self.experiments[experiment].settings, ours=[self.results, self.cache], cache=self.cache)

    def probed(self, device: str) -> Path:
        return self.layout.probe(device, self.devices[device].probe_key)

    def timings(self, experiment: str) -> Path:
        if not self.timing:
            return self.layout.timings(experiment, NO_KEY)
        return self.layout.timings(experiment, self.timing.keys.get(experiment, NO_KEY))

    def is_command(self, experiment: str) -> bool:
        return self.experiments[experiment].settings.kind.is_only_watched

    def runs(self, cell: Cell) -> list[Path]:
        return [self.layout.run(cell.folder, repeat) for repeat in range(self.repeats)]

    def sweep(self, cell: Cell) -> Path | None:
        if not cell.sweep:
            return None
        return self.layout.sweep(cell.folder, cell.sweep)

    def inference(self, cell: Cell) -> list[Path]:
        """Return the record of each process that serves the cell's model."""
        if not cell.inference:
            return []
        rounds = range(max(self.repeats, LEAST_INFERENCE_ROUNDS))
        return [self.layout.inference(cell.folder, cell.inference, number) for number in rounds]

    def evaluations(self, cell: Cell) -> dict[str, Path]:
        return {scorer: self.layout.evaluation(cell.folder, scorer, key) for scorer, key in cell.evaluations.items()}
