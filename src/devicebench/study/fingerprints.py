"""The digests that name a study's files. Each holds all that decides its file's content, and nothing else."""

from typing import Any

from devicebench.config.dataset import Dataset
from devicebench.config.experiment import Experiment, Recipe
from devicebench.config.settings import Settings
from devicebench.devices.kinds import KINDS
from devicebench.files import digest
from devicebench.study.model import Cell, DeviceSpec, ExperimentSpec, TimingSpec

# Every key counts towards a fingerprint unless it is listed here, so that a new one cannot be forgotten.
DATASET_NOT_COUNTING = {"path", "labels", "mirrors", "public_mirrors", "timeout", "max_unpacked_gb"}
EXPERIMENT_NOT_COUNTING = {"name", "dataset", "target", "target_accuracy", "devices", "modes", "sweep", "inference"}
NOT_COUNTING_IN_BASELINE = {"plan", "tune_budget"}
NOT_COUNTING_ON_A_CPU = {"tf32"}
RECIPE_NOT_CHECKED = {"epochs", "steps", "evaluate_every", "schedule", "grad_clip", "optimizer"}
DECIDE_DOWNLOADS = ("model", "model_args", "task", "args", "files", "model_source")


def dataset_key(name: str, content: str, options: Dataset, code: str) -> str:
    return digest(name, content, options.model_dump(exclude=DATASET_NOT_COUNTING), code)


def download_key(recipe: dict[str, Any], software: str, versions: dict[str, str]) -> str:
    return digest([recipe.get(key) for key in DECIDE_DOWNLOADS], software, versions)


def first_input_key(recipe: dict[str, Any], basis: object) -> str:
    """Return the key under which the first check stores the inputs that it sees.

    The key must hold nothing that a run's fingerprint lacks. Otherwise a change that retrains nothing would lead to an
    empty record, and so back to the runs of inputs that have since changed.
    """
    return digest(_without(recipe, RECIPE_NOT_CHECKED | NOT_COUNTING_ON_A_CPU), basis)


def check_key(experiment: Experiment, input_key: str) -> str:
    """Return the check's key. It reads some settings only in part, so that a new rate or length does not repeat it."""
    facts: list[object] = [input_key, experiment.trains, experiment.tf32, experiment.optimizer.name]
    if experiment.kind.has_own_functions:
        facts += [experiment.optimizer, "optimizer" in experiment.model_fields_set]
    if experiment.target:
        facts.append(experiment.target.metric)
    return digest(facts)


def trace_key(spec: ExperimentSpec, code: str) -> str:
    """Return the key of an experiment's traced step. It holds no card, so that changing them repeats nothing."""
    settings = spec.settings
    return digest(
        spec.recipe, spec.input_keys[-1], settings.workers, settings.protect_files, settings.allow_network, code
    )


def run_fingerprint(spec: ExperimentSpec, device: DeviceSpec, mode: str, seed: int, code: dict[str, str]) -> str:
    recipe = spec.recipe
    if not KINDS[device.settings.kind].is_accelerator:
        recipe = _without(recipe, NOT_COUNTING_ON_A_CPU)

    ignored = EXPERIMENT_NOT_COUNTING | set(Recipe.model_fields)  # The recipe counts with digests in place of paths.
    if mode == "baseline":
        ignored |= NOT_COUNTING_IN_BASELINE
    elif spec.settings.kind.has_prepared_data:
        ignored.add("workers")
    how = spec.settings.model_dump(exclude=ignored), mode, seed, device.settings.time_limit
    return digest(recipe, spec.input_keys[-1], how, device.identity, code["tune"], code["train"])


def command_fingerprint(spec: ExperimentSpec, device: DeviceSpec, code: dict[str, str]) -> str:
    """Return the key of a command's runs. `steps` is not in it, as it only scales the projection."""
    how = spec.settings.protect_files, spec.settings.allow_network, device.settings.time_limit
    return digest(spec.recipe, spec.input_keys[-1], how, device.identity, code["time_command"])


def timing_spec(settings: Settings, most_timings: int | None, cells: list[Cell], code: str) -> TimingSpec | None:
    """Return the keys of the short timings, or None if the study takes none."""
    folders: dict[str, list[str]] = {}
    for cell in cells:
        folders.setdefault(cell.experiment, []).append(cell.folder)
    has_comparison = max(map(len, folders.values()), default=0) > 1
    if not settings.timing_budget or not has_comparison:
        return None
    spec = TimingSpec(budget_seconds=settings.timing_budget, most_timings=most_timings, keys={}, aims={})
    for name, of_cells in folders.items():
        reference = of_cells[0]
        spec.keys[name] = digest(sorted(of_cells), code)
        aim = settings.margin_of_error, settings.timing_budget, most_timings, settings.repeats
        spec.aims[name] = digest(spec.keys[name], reference, aim)
    return spec


def _without(recipe: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in recipe.items() if key not in keys}
