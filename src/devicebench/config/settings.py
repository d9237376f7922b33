"""The keys of a study file, but for those of its experiments."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StringConstraints,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)

from devicebench.config import spellings
from devicebench.config.base import Amount, Count, Memory, Name, PositiveCount, Processes, Seconds, Section, at_most
from devicebench.config.cards import Card, forecast_choice
from devicebench.config.dataset import Dataset, WebAddress
from devicebench.config.device_names import with_implied_keys
from devicebench.config.experiment import Experiments, Modes
from devicebench.config.limits import MOST_REPEATS
from devicebench.config.spellings import choice, listed
from devicebench.errors import suggest
from devicebench.records.base import STORED

CONTEXT_MEGABYTES = 768
"""The part of a GPU's memory limit that is kept for CUDA's context and kernels, which the allocator does not count."""
LEAST_GPU_MEGABYTES = CONTEXT_MEGABYTES + 32
"""The smallest limit at which the allocator's first blocks and cuBLAS's workspace fit beside the context."""
BUILT_IN_DATASETS = ("sample", "mnist", "fashion-mnist", "cifar10", "cifar100")


def _scheduler_word(text: str) -> str:
    if not re.fullmatch(r"[\w.,:+@=&|*/\[\]-]+", text):
        raise ValueError(f"'{text}' holds characters that no scheduler accepts here. Remove spaces and quotes.")
    return text


SchedulerWord = Annotated[str, AfterValidator(_scheduler_word)]


def _memory_request(text: str) -> str:
    if spellings.folded(text) == "none":
        return "none"
    return f"{spellings.megabytes(text)}M"


class Cluster(Section):
    """The resources to ask a scheduler for. They are ignored on one machine."""

    INHERITED = frozenset({"memory"})

    partition: SchedulerWord | None = None
    """The partition or queue (Slurm's `-p`)."""
    account: SchedulerWord | None = None
    """The account to charge (`-A`)."""
    gpu_model: SchedulerWord | None = None
    """The scheduler's name for the GPU, such as `a100`, `a100-80gb` or `1g.10gb+me`. By default any will do."""
    nodelist: Annotated[SchedulerWord, BeforeValidator(spellings.joined)] | None = None
    """The nodes to run on (`--nodelist`). If it lists more than `nodes`, any of them will do."""
    constraint: SchedulerWord | None = None
    """Features that a node must have (`-C`). Only Slurm takes it."""
    exclusive: bool | None = None
    """Set it to `true` so that no other job shares the node (`--exclusive`)."""
    cores: PositiveCount | None = None
    """The cores on each node (`--cpus-per-task`). By default the `threads` of all the device's processes there."""
    memory: Annotated[str, AfterValidator(_memory_request)] | None = None
    """The memory on each node (`--mem`). By default `4G` for each process there. `none` asks for none, for sites that
    derive it from the cores or GPUs."""
    runtime: Annotated[str, BeforeValidator(lambda text: f"{spellings.time_with_unit(text):.0f}s")] | None = None
    """The longest that a job may take, with a unit (`-t`). By default `4h`."""


class Device(Section):
    """Hardware to train on: the CPU, or one or more GPUs."""

    INHERITED = frozenset({"time_limit"})

    name: Name = "cpu"
    """The name of its folder and of its rows in the report, in letters, digits and `_.+-`. By default it is made from
    the other keys."""
    kind: Annotated[Literal["cpu", "cuda"], BeforeValidator(choice("cpu", "cuda"))] = "cpu"
    """The kind of hardware: `cpu` or `cuda`. By default it is read from the name."""
    index: Count | None = None
    """The first GPU to use, among those visible, in the order of `nvidia-smi`. By default 0."""
    count: Processes = 1
    """The number of GPUs, or of CPU processes, on each node."""
    nodes: Processes = 1
    """The number of nodes of a Slurm cluster that train together."""
    parallel: Annotated[Literal["ddp", "dp"], BeforeValidator(choice("ddp", "dp"))] | None = None
    """The way to share the work: `ddp` for a process per GPU, or `dp` for `nn.DataParallel`, which runs only image
    classifiers in `baseline`. By default `ddp` if `count` or `nodes` is above 1."""
    threads: Processes | None = None
    """The number of CPU threads in each process. By default the usable physical cores are shared out, with at most 4
    for a GPU's process. On a cluster it is 4, or the process's share of `cluster.cores`."""
    memory_limit: Memory | None = None
    """The most memory that each GPU or CPU process may use, as in `16G`. Use it to see whether a smaller one would
    do."""
    time_limit: Seconds | None = None
    """The time limit for runs on this device. By default the study's."""
    price_per_hour: Amount | None = None
    """The price of the whole device for an hour, with all its GPUs and nodes."""
    cluster: Cluster = Cluster()
    """The resources that this device's jobs ask a scheduler for. Each key overrides the same key in the study's
    `cluster`."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Turn a word such as `cuda:1` into keys, and fill in the keys that follow from the others."""
        if isinstance(value, str):
            shorthand = spellings.device_shorthand(value)
            if shorthand:
                return shorthand
            raise ValueError(
                f"'{value}' is not a device. {suggest(value, ['auto', 'cpu', 'cuda', 'cuda:1'])} "
                "To give a device a name of your own, write {name: ..., kind: cuda}."
            )
        if isinstance(value, dict):
            return with_implied_keys(value)
        return value

    @model_validator(mode="after")
    def _fits_kind(self, info: ValidationInfo) -> Self:
        """Refuse keys that do not go with the device's kind, or with each other."""
        if info.context == STORED:
            return self
        if self.kind == "cpu" and self.parallel == "dp":
            raise ValueError("parallel: dp needs kind: cuda. For CPU processes, use parallel: ddp.")
        if self.nodes > 1 and self.parallel != "ddp":
            raise ValueError("several nodes train with parallel: ddp only. Set that, or remove nodes.")
        if self.kind == "cpu" and self.index is not None:
            raise ValueError("index chooses a GPU. Remove it, or set kind: cuda.")
        if self.kind == "cuda" and self.memory_limit and spellings.megabytes(self.memory_limit) < LEAST_GPU_MEGABYTES:
            raise ValueError(
                f"a memory_limit of {self.memory_limit} leaves no room beside CUDA's context, for which "
                f"{CONTEXT_MEGABYTES}M are set aside. Raise it to {LEAST_GPU_MEGABYTES}M or more."
            )
        return self

    @property
    def memory_limit_bytes(self) -> int | None:
        if not self.memory_limit:
            return None
        return spellings.megabytes(self.memory_limit) * 2**20

    @property
    def single(self) -> Self:
        """Return a device that is just one of this device's GPUs or processes."""
        return self.model_copy(update={"count": 1, "nodes": 1})

    @property
    def processes(self) -> int:
        """Return the number of training processes on each node."""
        if self.parallel == "ddp":
            return self.count
        return 1


def _package(text: str) -> str:
    """Return a requirement for pip in its normal form. Refuse a URL, and what the image has already."""
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        requirement = None
    if requirement is None or requirement.url:
        raise ValueError(f"'{text}' is not a package. Write its name, with a version or without, as in timm==1.0.20.")
    if requirement.name.lower() in ("torch", "torchvision"):
        raise ValueError(f"the image has {requirement.name} already. Remove it, and set container.torch for another.")
    return str(requirement)


class Container(Section):
    """The image of container mode."""

    image: str | None = None
    """A ready image to use in place of building one, by path or URI. It needs a `python` with torch, torchvision and
    `containers/requirements.txt`. A URI is pulled once, so use a tag that does not move."""
    packages: Annotated[list[Annotated[str, AfterValidator(_package)]], BeforeValidator(listed)] = []
    """Further packages for pip to install in the image, as in `[timm, transformers==5.17.0]`."""
    torch: Annotated[str, Field(pattern=r"^(2\.(9|[1-9]\d)|[3-9]\.\d+)\.\d+$")] = "2.14.1"
    """The release of torch in the image, 2.9 or newer."""
    torch_build: Annotated[str, Field(pattern=r"^(default|cpu|cu\d+)$")] = "default"
    """The build of torch. `default` is for CUDA 13, older GPUs and drivers need another such as `cu126`, and `cpu` has
    no CUDA."""
    bootstrap: Annotated[Literal["docker", "debootstrap"], BeforeValidator(choice("docker", "debootstrap"))] = "docker"
    """The source of the image's Debian. `docker` pulls it from a registry, and `debootstrap` needs that program on the
    host."""
    mirror: WebAddress | None = None
    """The Debian mirror for `debootstrap`. By default the host's."""


def _refuse_repeated_names(key: str, names: list[str]) -> None:
    """Refuse names that are equal but for their case. They become folders, and some file systems ignore case."""
    counts = Counter(name.casefold() for name in names)
    for name in names:
        if counts[name.casefold()] > 1:
            raise ValueError(f"{key}: two are named '{name}'. Give each a name of its own.")


class Settings(Section):
    """A study: the experiments to train, the devices to train them on, and how to measure them."""

    INHERITED = frozenset({"devices", "modes", "cpu_time_limit", "timing_budget"})

    results: Annotated[str, Field(min_length=1)] = "results"
    """The folder for this study's results."""
    cache: Annotated[str, Field(min_length=1)] | None = None
    """The folder for datasets, images and compiler output. By default `DEVICEBENCH_CACHE`, or
    `~/.cache/devicebench`."""
    devices: list[Device] | None = None
    """The devices to train on. By default `auto`: the CPU, one GPU of each model, and all GPUs together if there are
    several. With no GPU, `auto` is the CPU with a thread for each usable physical core, and also with one thread.
    With `[]` nothing is trained, and there are only forecasts."""
    forecast: Annotated[list[Card | Literal["rented"]] | Literal["auto"], WrapValidator(forecast_choice)] = "auto"
    """The cards to forecast, as in `[t4, h100-x8, {card: h100, price_per_hour: 2.50}]`. `rented` stands for the cards
    of our price list that suit the step. `auto` is `rented` unless all is trained on a GPU, and
    `none` turns forecasts off."""
    modes: Modes | None = None
    """The ways to train on each device: `baseline`, `tuned` or `mixed`. By default `auto`: the first two, and also
    `mixed` on a GPU from Volta on."""
    repeats: Annotated[PositiveCount, at_most(MOST_REPEATS)] = 3
    """The number of runs for each device and mode. Each run has its own process and its own seed."""
    margin_of_error: Annotated[float, BeforeValidator(spellings.percentage)] = 0.1
    """The margin within which each speed-up should be known, as in `5%`. After the repeats, short timings are added
    until it is reached or `timing_budget` is spent."""
    timing_budget: Annotated[float, Field(ge=0), BeforeValidator(spellings.duration)] | None = None
    """The most time that the whole study spends on short timings; 0 turns them off. By default `30s` or 48 timings,
    but on a cluster it is 0 and must stay so."""
    currency: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=20)] = "USD"
    """A label for prices and costs. Nothing is converted."""
    seed: Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(spellings.whole_number)] = 0
    """The random seed. Repeat k uses this seed plus k."""
    time_limit: Seconds | None = None
    """The time of steady training after which each run stops, as in `60s`. A stopped run has a speed and a projected
    total, but no scores."""
    cpu_time_limit: Seconds | None = None
    """A time limit for CPU devices alone, so that GPUs train to the end. By default `time_limit`."""
    probe: bool = True
    """Set it to `false` to skip the probe, which measures each device's first call and its peak rate in FLOP per
    second."""
    datasets: dict[Name, Dataset] = Field(default_factory=dict)
    """Your own image datasets, and options for the built-in ones, by name."""
    experiments: Experiments
    """The list of what to train. With `[]`, only the probe runs."""
    cluster: Cluster = Cluster()
    """The resources that every job asks a scheduler for."""
    container: Container = Container()
    """The image that `--use-singularity` runs jobs in."""

    @field_validator("devices", "modes", mode="before")
    @classmethod
    def _auto(cls, value: Any, info: ValidationInfo) -> Any:
        """Return the list of names, or None for `auto`."""
        names = spellings.words(value)
        if not any(spellings.folded(name) == "auto" for name in names):
            return names
        if len(names) > 1:
            raise ValueError(f"auto stands alone. Write {info.field_name}: auto, or name them all.")
        return None

    @field_validator("datasets", mode="before")
    @classmethod
    def _built_in_spellings(cls, value: Any) -> Any:
        """Respell the names of built-in datasets, and give an entry with no keys the default options."""
        if not isinstance(value, dict):
            return value
        names = [spellings.known_spelling(name, BUILT_IN_DATASETS) or name for name in value]
        entries = [entry or {} for entry in value.values()]
        return dict(zip(spellings.distinct(names), entries, strict=True))

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        """Check that no name is used twice, and that every dataset that is named can be found."""
        _refuse_repeated_names("devices", [device.name for device in self.devices or []])
        _refuse_repeated_names("experiments", [experiment.name for experiment in self.experiments])
        _refuse_repeated_names("datasets", list(self.datasets))
        for name, dataset in self.datasets.items():
            if dataset.path is None and name not in BUILT_IN_DATASETS:
                raise ValueError(
                    f"datasets.{name}: give it a path, or use a built-in name. {suggest(name, BUILT_IN_DATASETS)}"
                )
        for position, experiment in enumerate(self.experiments):
            if experiment.dataset and self.dataset_name(experiment.dataset) is None:
                raise ValueError(
                    f"experiments[{position}].dataset: '{experiment.dataset}' is not a dataset. "
                    f"{suggest(experiment.dataset, [*self.datasets, *BUILT_IN_DATASETS])} "
                    "Your own data needs an entry under datasets, as in mine: {path: ...}."
                )
        return self

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if self.devices != []:
            return self
        if self.forecast == [] or not any(experiment.trains for experiment in self.experiments):
            raise ValueError(
                "devices: with [] there are only forecasts. Name cards and something to train, or devices."
            )
        return self

    def dataset_name(self, typed: str) -> str | None:
        """Return the name of the dataset that the user means, whatever its case and punctuation, or None."""
        if typed in self.datasets:
            return typed
        return spellings.known_spelling(typed, [*self.datasets, *BUILT_IN_DATASETS])
