"""Keeping torch's compiler out of jobs that do not compile. Importing it is a third of a short job."""

import importlib
import importlib.util
import inspect
import sys
from functools import cache
from types import ModuleType

import torch


@cache
def optimizer_class(name: str) -> type[torch.optim.Optimizer]:
    """PyTorch's own, less the decorators that import the compiler only to hide these methods from it."""
    original = getattr(torch.optim, name)
    methods = {method: inspect.unwrap(getattr(original, method)) for method in ("add_param_group", "zero_grad", "step")}
    return type(name, (original,), methods | {"step": torch.no_grad()(methods["step"])})


def import_transforms() -> ModuleType:
    """torchvision.transforms, without the rest of torchvision, whose detection operators import the compiler."""
    # Elsewhere a loader's workers get the transforms pickled, for which their modules must stay importable by name.
    if "torchvision" in sys.modules or sys.platform != "linux" or not (spec := importlib.util.find_spec("torchvision")):
        return importlib.import_module("torchvision.transforms")
    sys.modules["torchvision"] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module("torchvision.transforms")
    finally:  # So that a model that imports torchvision gets all of it.
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
            del sys.modules[name]
