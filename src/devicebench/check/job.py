"""One batch through a model, before any long job: what is wrong with it, and what later stages must know."""

import pickle
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from devicebench.config.experiment import Recipe
from devicebench.data.prepared import Prepared, open_prepared
from devicebench.errors import UserError, brief, is_out_of_memory, known_fix
from devicebench.models.adapt import notes_on
from devicebench.models.build import build_model, refuse_batches_of_one
from devicebench.models.user_file import unfollowed_imports, user_line
from devicebench.records import DatasetInfo, ModelCheck
from devicebench.study.model import Study
from devicebench.study.recipe import job_settings
from devicebench.workload.predict import pixels_for

IMAGES = 3
"""Few, so that large models are quick; and odd, so that a wrong `view(-1, ...)` shows."""


class HardCodedCuda(BaseException):
    """Not an Exception, so that no other explanation is given for it."""


class NoCuda(TorchFunctionMode):
    """Finds a hard-coded GPU whether or not this machine has one."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        moves = func in (torch.Tensor.to, torch._C._nn._parse_to, torch.Tensor.type)
        targets = [kwargs.get("device"), *(args if moves else ())]
        if func is torch.Tensor.cuda or any(isinstance(t, str | torch.device) and "cuda" in str(t) for t in targets):
            raise HardCodedCuda
        return func(*args, **kwargs)


def check_experiment(study: Study, name: str) -> None:
    experiment = job_settings(study, name)
    found = check_model(experiment, open_prepared(study.prepared_entry(experiment.dataset)))
    print(
        f"{name}: the model fits the data, and has {found.parameters:,} parameters."
        + "".join(f" {note}" for note in found.notes),
        *found.warnings,
        sep="\nwarning: ",
    )
    found.write(study.check(name))


def check_model(recipe: Recipe, data: Prepared) -> ModelCheck:
    if 2 * recipe.augment.crop >= min(data.info.height, data.info.width):
        raise UserError(f"augment.crop is the padding, not the size, and {recipe.augment.crop} is too much. Try 4.")
    file = Path(recipe.source_file) if recipe.source_file else None
    try:
        with NoCuda():
            model = build_model(recipe, data.info, seed=0)
            images = pixels_for(recipe, data.info, torch.device("cpu"))(torch.tensor(data.train.images[:IMAGES]))
            if len(images) == 1:
                images = images.repeat(IMAGES, 1, 1, 1)
            found = _inspect(model, images, data.info, recipe, file)
    except HardCodedCuda as error:
        raise UserError(
            f"{recipe.model} names a GPU itself{user_line(error, file)}. devicebench moves the model to each "
            "device: remove .cuda() and .to('cuda'), and make new tensors with device=x.device."
        ) from None
    refuse_batches_of_one(recipe, data.info, found, devices=1)
    if file:
        found.unfollowed_imports = unfollowed_imports(file)
        found.cuda_problem = stray_tensor(model, images.shape, file)
    return found


def _inspect(
    model: nn.Module, images: torch.Tensor, data: DatasetInfo, recipe: Recipe, file: Path | None
) -> ModelCheck:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise UserError(f"{recipe.model} has no parameters to train. Keep layers in attributes or an nn.ModuleList.")
    torch_state, host_state = torch.get_rng_state(), _host_random_state(model)
    with FlopCounterMode(display=False) as counter:
        outputs = _forward(model.train(), images, data, recipe, file)
        if not outputs.requires_grad:
            raise UserError(f"no gradient flows to the output of {recipe.model}. Remove detach() or no_grad from it.")
        forward_flops = counter.get_total_flops()
        nn.functional.cross_entropy(outputs, torch.zeros(len(images), dtype=torch.long)).backward()
    found = ModelCheck(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        forward_flops_per_item=forward_flops / len(images),
        train_flops_per_item=counter.get_total_flops() / len(images),
        ends_in_softmax=bool((outputs >= 0).all() and torch.allclose(outputs.sum(1), torch.ones(1), atol=1e-4)),
        has_dropout=not torch.equal(torch_state, torch.get_rng_state()),
        has_batch_norm=any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()),
        has_unused_parameters=any(parameter.grad is None for parameter in trainable),
        notes=notes_on(model),
        draws_on_host=host_state != _host_random_state(model),
    )
    with torch.no_grad():
        try:
            model(images[:1])
        except ValueError:  # BatchNorm, with one value per channel.
            found.trains_on_one_row = False
        first, again = (_forward(model.eval(), images[:1], data, recipe, file) for _ in range(2))
    if not torch.allclose(first, again, equal_nan=True):
        raise UserError(
            f"{recipe.model} answers at random in evaluation mode, so it has no one accuracy. "
            "If it calls F.dropout, pass training=self.training."
        )
    return found


def _host_random_state(model: nn.Module) -> bytes:
    """Of Python's and NumPy's generators: the global ones, and those that the model's modules keep."""
    kinds = random.Random, np.random.Generator, np.random.RandomState
    own = [value for module in model.modules() for value in vars(module).values() if isinstance(value, kinds)]
    return pickle.dumps((random.getstate(), np.random.get_state(), own))


def _forward(
    model: nn.Module, images: torch.Tensor, data: DatasetInfo, recipe: Recipe, file: Path | None
) -> torch.Tensor:
    misfit = (
        f"{recipe.model} does not fit the data, whose images are {data.channels} x {data.height} x {data.width} "
        "(channels, height, width)"
    )
    fix = "Set the dataset's size and channels to what the model expects, or change its layers."
    try:
        outputs = model(images)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if not isinstance(error, RuntimeError | ValueError | AssertionError):
            fix = known_fix(error) or "Mend its forward."
            raise UserError(f"{recipe.model} fails{user_line(error, file)}: {brief(error)}. {fix}") from None
        raise UserError(f"{misfit}: {brief(error)}{user_line(error, file)}. {fix}") from None
    if not isinstance(outputs, torch.Tensor):
        raise UserError(f"{recipe.model} returns a {type(outputs).__name__}. Return only the tensor of class scores.")
    if outputs.ndim != 2 or len(outputs) != len(images):
        raise UserError(
            f"{misfit}: for {len(images)} it returns the shape {tuple(outputs.shape)}, not one row each. {fix} "
            "Flatten with x.flatten(1), not squeeze()."
        )
    if outputs.shape[1] != len(data.classes):
        raise UserError(
            f"{recipe.model} has {outputs.shape[1]} outputs, but the data has {len(data.classes)} classes. "
            f"Give its last layer {len(data.classes)} outputs, in the file or through model_args."
        )
    return outputs


def stray_tensor(model: nn.Module, shape: torch.Size, file: Path | None) -> str | None:
    """Run the model on fake GPU tensors, to find one that `.to(device)` leaves behind."""
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            moved = {
                name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
                for name, tensor in [*model.named_parameters(), *model.named_buffers()]
            }
            torch.func.functional_call(model.train(), moved, torch.empty(shape, device="cuda"))
    except Exception as error:  # Fake tensors cannot run every model, and that is no fault of the model.
        if "cuda" in str(error) and "cpu" in str(error):
            return (
                f"The model keeps a tensor on the CPU that meets GPU tensors{user_line(error, file)}, so it cannot "
                "run on a GPU. Store it with register_buffer, keep layers in an nn.ModuleList, or make it with "
                "device=x.device."
            )
    return None
