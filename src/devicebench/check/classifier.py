"""What only an image classifier can get wrong."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from devicebench.check.passes import Example, inspect_passes
from devicebench.errors import UserError, brief, is_out_of_memory, known_fix
from devicebench.fast.forward import class_scores
from devicebench.models.user_file import user_line
from devicebench.records import ModelCheck
from devicebench.workload.classifier import Classifier

MISFIT_FIX = "Set the dataset's size and channels to what the model expects, or change its layers."


def check_classifier(task: Classifier, model: nn.Module, example: Example) -> ModelCheck:
    recipe, (images, _) = task.experiment, example.decoded
    if 2 * recipe.augment.crop >= min(task.info.height, task.info.width):
        raise UserError(f"augment.crop is the padding, not the size, and {recipe.augment.crop} is too much. Try 4.")
    outputs = _forward(task, model.train(), images)
    scores = _scores(task, outputs, len(images))
    _scores(task, _forward(task, model.eval(), images), len(images))
    found = inspect_passes(task, model, example)
    if found.random_in_evaluation:
        raise UserError(
            f"{recipe.model} answers at random in evaluation mode, so it has no one accuracy. "
            "If it calls F.dropout, pass training=self.training."
        )
    found.ends_in_softmax = bool((scores >= 0).all() and torch.allclose(scores.sum(1), torch.ones(1), atol=1e-4))
    if not isinstance(outputs, torch.Tensor):
        found.notes.append("The model returns several things. Only its logits, or else the first, enter the loss.")
    if not scores[:, 0].any() and len(task.info.classes) == 2:
        found.notes.append(f"The model's single output is the logit of the class '{task.info.classes[1]}'.")
    return found


def _misfit(task: Classifier) -> str:
    shape = f"{task.info.channels} x {task.info.height} x {task.info.width}"
    return f"{task.experiment.model} does not fit the data, whose images are {shape} (channels, height, width)"


@torch.no_grad()
def _forward(task: Classifier, model: nn.Module, images: torch.Tensor) -> Any:
    try:
        return model(images)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        file = task.experiment.source_file
        where = user_line(error, Path(file) if file else None)
        if isinstance(error, RuntimeError | ValueError | AssertionError):
            raise UserError(f"{_misfit(task)}: {brief(error)}{where}. {MISFIT_FIX}") from None
        fix = known_fix(error) or "Mend its forward."
        raise UserError(f"{task.experiment.model} fails{where}: {brief(error)}. {fix}") from None


def _scores(task: Classifier, outputs: Any, rows: int) -> torch.Tensor:
    name, classes, scores = task.experiment.model, len(task.info.classes), class_scores(outputs, rows)
    if not isinstance(scores, torch.Tensor):
        raise UserError(f"{name} returns a {type(scores).__name__}. Return the tensor of class scores.")
    if scores.ndim != 2 or len(scores) != rows:
        raise UserError(
            f"{_misfit(task)}: for {rows} it returns the shape {tuple(scores.shape)}, not one row each. {MISFIT_FIX} "
            "Flatten with x.flatten(1)."
        )
    if scores.shape[1] != classes:
        raise UserError(
            f"{name} has {scores.shape[1]} outputs, but the data has {classes} classes. "
            f"Give its last layer {classes} outputs, in the file or through model_args."
        )
    return scores
