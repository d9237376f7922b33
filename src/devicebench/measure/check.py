"""The check of one experiment, which runs on the CPU before any long job."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import nn

from devicebench.data.names import some
from devicebench.devices.precision import allow_tf32, uses_tf32
from devicebench.errors import UserError, attempt
from devicebench.fast.python_state import python_state
from devicebench.measure.check_on_a_card import gpu_problem
from devicebench.records import ModelCheck
from devicebench.study.inputs import Inputs
from devicebench.study.model import Study
from devicebench.study.places import Places
from devicebench.tasks import check_measurements
from devicebench.tasks.check_classifier import check_classifier
from devicebench.tasks.check_gpu import OWN_DEVICE_FIX, HardCodedCuda, NoCuda
from devicebench.tasks.check_optimizer import try_optimizer
from devicebench.tasks.check_passes import inspect_passes
from devicebench.tasks.check_reads import InputFinder
from devicebench.tasks.check_threads import own_thread_count_refused
from devicebench.tasks.check_user_task import (
    idle_function_cautions,
    inspect_user_task,
    refuse_own_optimizer,
    try_collating,
)
from devicebench.tasks.classifier import Classifier
from devicebench.tasks.example import Example, example_batch, held_out_batch
from devicebench.tasks.global_settings import own_settings_kept
from devicebench.tasks.task import Task
from devicebench.tasks.user_file import as_script, import_file, source_path, user_line
from devicebench.tasks.user_task import UserTask
from devicebench.tasks.workload import model_signature, open_task, refuse_unsound_parts
from devicebench.watching import watching


class Checked(NamedTuple):
    """A model that has taken its first passes, the batch that it took, and what the passes showed."""

    model: nn.Module
    example: Example
    check: ModelCheck


def check_experiment(study: Study, name: str) -> None:
    """Try the experiment on a few rows, print what that showed, and store it for the later jobs."""
    spec = study.experiments[name]
    settings = spec.settings
    file = source_path(settings)
    if settings.tf32:
        allow_tf32()
    reads = InputFinder(study, name)
    try:
        with (
            NoCuda(),
            own_thread_count_refused(file, also_on_import=settings.kind.has_own_functions),
            watching() as seen,
            own_settings_kept() as set_in_passes,
            as_script(file, "during the check"),
        ):
            task = open_task(study, name)
            example, check = _check_task(task, names_optimizer=spec.names_optimizer)
    except HardCodedCuda as error:
        raise UserError(f"'{name}' names a GPU itself{user_line(error, file)}. {OWN_DEVICE_FIX}") from None
    inputs = reads.inputs(seen)

    refuse_unsound_parts(task, check, devices=1, ranks=1)
    if check.has_batch_norm and settings.micro_batches > 1:
        check.cautions.append("BatchNorm sees each micro-batch alone, so this is not the whole batch's model.")
    if settings.tf32 and not uses_tf32():
        raise UserError(f"'{name}' has tf32: true, but its code turns TF32 off. Remove one of the two.")
    if uses_tf32() and not settings.tf32:
        check.notes.append("The code or its environment turns TF32 on, and every mode keeps it on.")
    if file:
        check.imported_code = reads.imported_code_digest()
        with own_settings_kept(), as_script(file, "during the check"):
            check.cuda_problem = gpu_problem(task, example.decoded, held_out_batch(task), file)
    if set_in_passes:
        check.cautions.append(
            f"The code changes {', '.join(set_in_passes)} each time it runs, which cannot be undone and so is part of "
            "every result. Remove that, or move it to the top of the file."
        )
    _note_inputs(check, inputs, study.places(name))

    _print_findings(name, task, check)
    inputs.write(study.inputs(name))
    check.write(study.check(name))


def _check_task(task: Classifier | UserTask, *, names_optimizer: bool) -> tuple[Example, ModelCheck]:
    """Run the checks that suit this kind of task. Return the batch that they used, and what they found."""
    if isinstance(task, Classifier):
        _, example, check = _check_training(task, partial(_take_classifier_passes, task))
        return example, check

    if names_optimizer:
        refuse_own_optimizer(task)
    cautions = idle_function_cautions(task)
    data_signature = task.signature()
    try_collating(task)
    model, example, check = _check_training(task, partial(_take_task_passes, task))
    check.cautions += cautions
    inspect_user_task(task, model, check, data_signature)
    return example, check


def _check_training(task: Task, take_passes: Callable[[], Checked]) -> Checked:
    """Take the first passes and optimizer steps, see whether they change anything outside the model, and measure."""
    file = source_path(task.experiment)
    outside_model = []
    first_model_signature = None
    if file:
        outside_model = [import_file(file).module, *task.data_objects()]
        # The first model and batch may fill caches, which a second model may as well share.
        first_model_signature = model_signature(task.model(seed=0))
        with attempt(UserError):
            example_batch(task)

    state_before = python_state(outside_model)
    model, example, check = take_passes()
    if task.experiment.trains:
        try_optimizer(task, model, check)
    check.has_outside_state = python_state(outside_model) != state_before
    check.model_signature = first_model_signature
    check_measurements.measure(task, model, example, check)
    return Checked(model, example, check)


def _take_classifier_passes(task: Classifier) -> Checked:
    """Build a classifier, and pass a few images through it."""
    model = task.model(seed=0)
    example = example_batch(task)
    return Checked(model, example, check_classifier(task, model, example))


def _take_task_passes(task: UserTask) -> Checked:
    """Build a task file's model, and pass a few rows through it, which is quick.

    The study has no such small batch, so a task that fails on it is tried again on batches of the study's size.
    """
    model = task.model(seed=0)
    try:
        example = example_batch(task)
        return Checked(model, example, inspect_passes(task, model, example))
    except UserError:
        if task.needs_whole_batches:
            raise
    del model
    task.needs_whole_batches = True
    return _take_task_passes(task)


def _note_inputs(check: ModelCheck, inputs: Inputs, places: Places) -> None:
    """Note the files and environment variables that the user's code was seen to read."""
    names = [path.name for path in inputs.paths(places)]
    for variable in inputs.variables:
        names.append(f"${variable}")
    if names:
        check.notes.append(f"The code reads {some(names, 3)}, so a change there trains it again.")


def _print_findings(name: str, task: Task, check: ModelCheck) -> None:
    """Print the sizes of the model and the data, and the check's notes and warnings."""
    print(
        f"{name}: the model fits the data, and has {check.parameters:,} parameters. There are "
        f"{task.info.train_count:,} training and {task.info.test_count:,} test rows."
    )
    for note in check.notes:
        print(note)
    for warning in check.warnings:
        print(f"warning: {warning}")
