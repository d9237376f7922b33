"""From an experiment's `model` to a module on the CPU."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn

from devicebench.config.experiment import Recipe
from devicebench.errors import UserError, brief, suggest
from devicebench.fast.randomness import seed_everything
from devicebench.models.global_settings import own_settings_kept
from devicebench.models.reference import MODELS, Shape
from devicebench.models.user_file import find_in_file, user_line
from devicebench.models.weights import load_weights
from devicebench.records import DatasetInfo


@own_settings_kept()
def build_model(recipe: Recipe, data: DatasetInfo, seed: int) -> nn.Module:
    """Initial weights are drawn on the CPU, so a seed gives the same ones for every device and mode."""
    shape, classes = (data.channels, data.height, data.width), len(data.classes)
    assert recipe.model
    source, _, name = recipe.model.rpartition(":")
    file = Path(source) if recipe.source_file else None
    constructor = find_in_file(file, name) if file else None
    seed_everything(seed)
    try:
        if constructor:
            model = _from_user(constructor, recipe.model_args, shape, classes)
        elif source:
            model = _from_torchvision(name, recipe.model_args, shape, classes)
        else:
            model = MODELS[name](shape, classes, **recipe.model_args)
        if not isinstance(model, nn.Module):
            raise UserError(f"{recipe.model} gives a {type(model).__name__}. It must give a torch.nn.Module.")
        if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            with torch.no_grad():
                model.eval()(torch.zeros(1, *shape))
    except UserError:
        raise
    except Exception as error:
        small = not source and isinstance(error, RuntimeError)
        fix = "Raise the dataset's size." if small else "Check model_args, which its constructor is called with."
        raise UserError(
            f"{recipe.model} cannot be built for {data.height} x {data.width} images"
            f"{user_line(error, file)}: {brief(error)}. {fix}"
        ) from None
    if recipe.weights:
        load_weights(model, Path(recipe.weights))
    return model.train()


def _from_user(constructor: Any, arguments: dict[str, Any], shape: Shape, classes: int) -> Any:
    """Arguments with the usual names for the dataset's classes and channels are filled in."""
    if isinstance(constructor, nn.Module):
        raise UserError("name the model's class, or a function that returns it, so that each run starts afresh.")
    usual = {"num_classes": classes, "n_classes": classes, "in_channels": shape[0]}
    accepted = inspect.signature(constructor).parameters
    # A default for in_channels is often the width of some inner layer, so it is left alone.
    if "in_channels" in accepted and accepted["in_channels"].default not in (inspect.Parameter.empty, 1, 3):
        del usual["in_channels"]
    return constructor(**({key: value for key, value in usual.items() if key in accepted} | arguments))


def _from_torchvision(name: str, arguments: dict[str, Any], shape: Shape, classes: int) -> nn.Module:
    import torchvision  # It takes a second, which most jobs need not spend.

    classifiers = torchvision.models.list_models(torchvision.models)
    if name not in classifiers:
        raise UserError(f"torchvision has no classifier '{name}'. {suggest(name, classifiers)}")
    if arguments.get("weights") or arguments.get("pretrained"):
        raise UserError("model_args cannot download weights. Save them to a file, and name it under weights.")
    defaults: dict[str, Any] = {"num_classes": classes}
    if name in ("googlenet", "inception_v3"):
        defaults |= {"aux_logits": False, "init_weights": True}
    if name.startswith("vit_"):
        defaults["image_size"] = shape[1]
    if name == "maxvit_t":
        defaults["input_size"] = shape[1:]
    model = torchvision.models.get_model(name, **(defaults | arguments))
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    if shape[0] == 1:  # As if the grey image were repeated in all three channels.
        first.in_channels, first.weight = 1, nn.Parameter(first.weight.detach().sum(1, keepdim=True))
    return model
