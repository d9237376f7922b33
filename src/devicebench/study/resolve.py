"""The step from settings to a study, with every run and the fingerprint that names its files."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from devicebench.config.command import refuse_launchers
from devicebench.config.dataset import Dataset
from devicebench.config.experiment import Experiment
from devicebench.config.limits import MOST_RUNS
from devicebench.config.settings import Settings
from devicebench.data.listing import link_targets
from devicebench.data.locate import local_content, with_absolute_labels
from devicebench.data.sources import SAMPLE, SOURCES
from devicebench.errors import UserError
from devicebench.files import absolute, digest
from devicebench.study import fingerprints
from devicebench.study.cards import forecasts_rented_cards, listed_cards, may_measure_a_known_card
from devicebench.study.cells import cells_of
from devicebench.study.code import stage_digests
from devicebench.study.devices import Host, identity, resolve_devices
from devicebench.study.image_spec import image_spec
from devicebench.study.inputs import Environment, keys_until_current
from devicebench.study.layout import Layout
from devicebench.study.model import Cell, DatasetSpec, DeviceSpec, ExperimentSpec, Study
from devicebench.study.packages import installed_versions, may_download
from devicebench.study.places import Places
from devicebench.study.published import find_published
from devicebench.study.recipe import files_read, recipe_of, with_absolute_paths

DEFAULT_TIMING_SECONDS, DEFAULT_TIMINGS = 30.0, 48


def cache_folder(configured: str | None = None) -> Path:
    return absolute(configured or os.environ.get("DEVICEBENCH_CACHE") or "~/.cache/devicebench")


def results_folder(typed: str) -> Path:
    """Return the folder, as a relative path if it lies in the working directory."""
    path = absolute(typed)
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    if "{" in str(path) or "}" in str(path):
        raise UserError(f"results: Snakemake reads the braces in '{path}' as wildcards. Choose another folder.")
    if path.is_file():
        raise UserError(f"results: {path} is a file. Name a folder.")
    return path


def resolve(settings: Settings, host: Host, files: Sequence[Path] = ()) -> Study:
    """Return the study that these settings describe on this host. `files` are those that they came from."""
    if not settings.experiments and not settings.probe:
        raise UserError("experiments: with none, only the probe runs, and probe is false. Add one, or remove probe.")
    most_timings = DEFAULT_TIMINGS if settings.timing_budget is None else None
    settings = _with_timing_budget(settings, host)
    resolver = Resolver(settings, host)
    _refuse_too_many_runs(settings, len(resolver.devices))

    experiments: dict[str, ExperimentSpec] = {}
    cells: list[Cell] = []
    for position, typed in enumerate(settings.experiments):
        dataset = resolver.add_dataset(typed)
        try:
            experiments[typed.name] = resolver.experiment(typed, dataset)
            cells += cells_of(experiments[typed.name], settings, resolver.devices, host, resolver.code)
        except UserError as error:
            raise UserError(f"experiments[{position}] ({typed.name}): {error}") from None

    our_cells = [cell for cell in cells if not experiments[cell.experiment].settings.kind.is_only_watched]
    devices = _devices_in_use(resolver.devices, cells)
    cards, rents = listed_cards(settings), forecasts_rented_cards(settings, list(devices.values()))
    if cards or rents or may_measure_a_known_card(settings, list(devices.values())):
        for spec in experiments.values():
            if spec.settings.trains:
                spec.trace_key = fingerprints.trace_key(spec, resolver.code["forecast"])
    return Study(
        files=[os.path.relpath(file.resolve(), resolver.results.resolve()) for file in files],
        config={"devices": "auto", "modes": "auto"} | settings.model_dump(mode="json", exclude_none=True),
        results=resolver.results,
        cache=resolver.cache,
        code=resolver.code["all"],
        stage_code=resolver.code,
        on_cluster=host.on_cluster,
        repeats=settings.repeats,
        seed=settings.seed,
        probe=settings.probe,
        image=resolver.image,
        devices=devices,
        datasets=resolver.datasets,
        experiments=experiments,
        cells=cells,
        cards=cards,
        forecasts_rented_cards=rents,
        notes=resolver.notes + _notes_on_missing_sweeps(cells, experiments),
        timing=fingerprints.timing_spec(settings, most_timings, our_cells, resolver.code["time_cell"]),
    )


class Resolver:
    """The parts of a study that its experiments share: the image, the devices and the datasets."""

    def __init__(self, settings: Settings, host: Host) -> None:
        self._settings = settings
        self.cache = cache_folder(settings.cache)
        self.results = results_folder(settings.results)
        self.code = stage_digests()
        self.datasets: dict[str, DatasetSpec] = {}

        self.image = None
        self._software = host.torch
        if host.in_container:
            self.image = image_spec(settings.container, self.cache)
            self._software = self.image.key

        self.devices: dict[str, DeviceSpec] = {}
        devices, self.notes = resolve_devices(settings, host)
        for device in devices:
            facts = identity(device, host)
            probe_key = digest(facts, self._software, self.code["probe"])
            self.devices[device.name] = DeviceSpec(settings=device, identity=facts, probe_key=probe_key)

    def add_dataset(self, experiment: Experiment) -> str | None:
        """Add the dataset that an experiment trains on, if it has one, and return its name."""
        if not experiment.dataset:
            return None
        name = self._settings.dataset_name(experiment.dataset)
        assert name
        if name not in self.datasets:
            self.datasets[name] = self._dataset(name)
        if not experiment.pretrained or self.datasets[name].options.size:
            return name
        # The weights decide the images' size, so the experiment gets a copy of its own.
        copy_name = f"{name}@{experiment.name}"
        self.datasets[copy_name] = self.datasets[name].model_copy(
            update={"original": name, "sized_for": experiment.name}
        )
        return copy_name

    def _dataset(self, name: str) -> DatasetSpec:
        options = self._settings.datasets.get(name, Dataset())
        downloads = options.path is None and name in SOURCES
        if downloads:
            content = digest(SOURCES[name].checksums)
            source = self.cache / "raw" / f"{name}-{content}"
        else:
            source = absolute(options.path) if options.path else SAMPLE
            options = with_absolute_labels(options)
            content = local_content(name, source, options, self.cache)
        key = fingerprints.dataset_key(name, content, options, self.code["prepare"])
        spec = DatasetSpec(options=options, source=source, downloads=downloads, content=content, key=key)
        if self.image and not downloads:
            spec.link_targets = tuple(sorted(link_targets(source)))
        return spec

    def experiment(self, typed: Experiment, dataset: str | None) -> ExperimentSpec:
        """Return the experiment with the keys that decide when it is checked and trained again."""
        layout = Layout(self.results)
        experiment = with_absolute_paths(typed).model_copy(update={"dataset": dataset})
        reads = files_read(experiment, ours=[self.results, self.cache])
        recipe = recipe_of(experiment, reads, self.cache)
        # In container mode, the image stands for the packages.
        versions = {} if self.image else installed_versions(experiment)
        first_stage = "time_command" if typed.command else "check"
        also_decisive: list[object] = [self._software, versions, self.code[first_stage]]
        if typed.command:
            refuse_launchers(typed.command)
            also_decisive.append(Environment.here().digest_for_commands())
        if dataset:
            also_decisive.append(self.datasets[dataset].key)

        published = None
        if may_download(experiment):
            key = fingerprints.download_key(recipe, self._software, versions)
            published = find_published(key, layout.pin(typed.name, key), self.cache)
            also_decisive.append(published.departure)

        first_key = fingerprints.first_input_key(recipe, also_decisive)
        places = Places.of(experiment, ours=[self.results, self.cache], cache=self.cache)
        input_keys = keys_until_current(first_key, partial(layout.inputs, typed.name), places)
        return ExperimentSpec(
            settings=experiment,
            recipe=recipe,
            check_key=fingerprints.check_key(typed, input_keys[-1]),
            input_keys=tuple(input_keys),
            names_optimizer="optimizer" in typed.model_fields_set,
            reads=tuple(reads),
            versions=versions,
            published=published,
        )


def _with_timing_budget(settings: Settings, host: Host) -> Settings:
    if settings.timing_budget and host.on_cluster:
        raise UserError(
            "timing_budget: timings take turns between the devices within seconds, and on a cluster each device has "
            "an allocation of its own. Remove timing_budget, and raise repeats for narrower intervals."
        )
    if host.on_cluster:
        return settings.model_copy(update={"timing_budget": 0.0})
    if settings.timing_budget is None:
        return settings.model_copy(update={"timing_budget": DEFAULT_TIMING_SECONDS})
    return settings


def _refuse_too_many_runs(settings: Settings, device_count: int) -> None:
    runs = 0
    for experiment in settings.experiments:
        modes = experiment.modes or settings.modes or ["baseline", "tuned"]
        devices = len(experiment.devices or []) or device_count
        runs += len(modes) * devices * settings.repeats
    if runs > MOST_RUNS:
        raise UserError(
            f"the study has {runs:,} runs, and the limit is {MOST_RUNS:,}. Lower repeats, or split it into several "
            "studies and join them with devicebench compare."
        )


def _devices_in_use(devices: dict[str, DeviceSpec], cells: list[Cell]) -> dict[str, DeviceSpec]:
    """Return the devices that train or score something. A study without experiments probes them all."""
    if not cells:
        return devices
    used: set[str] = set()
    for cell in cells:
        used.update([cell.device], cell.evaluations)
    return {name: device for name, device in devices.items() if name in used}


def _notes_on_missing_sweeps(cells: list[Cell], experiments: dict[str, ExperimentSpec]) -> list[str]:
    notes = []
    if not cells and any(spec.settings.sweep or spec.settings.inference for spec in experiments.values()):
        notes.append("sweep and inference are left out, as they need a device.")
    for cell in cells:
        note = f"{cell.device} gets no sweep, as it spans several nodes. Sweep a device of one such node."
        if experiments[cell.experiment].settings.sweep and not cell.sweep and note not in notes:
            notes.append(note)
    return notes
