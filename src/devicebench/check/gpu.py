"""Finding, without a GPU, what would keep a model from moving between devices."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from devicebench.fast.forward import Loss, Objective
from devicebench.fast.nested import mapped
from devicebench.models.user_file import user_line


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


def stray_tensor(model: nn.Module, loss: Loss, batch: Any, file: Path | None) -> str | None:
    """Compute the loss on fake GPU tensors, to find one that `.to(device)` leaves behind."""

    def faked(leaf: Any) -> Any:
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="cuda") if torch.is_tensor(leaf) else leaf

    objective = Objective(model.train(), loss)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            moved = mapped(faked, dict([*objective.named_parameters(), *objective.named_buffers()]))
            torch.func.functional_call(objective, moved, (mapped(faked, batch),))
    except Exception as error:  # Fake tensors cannot run every model, and that is no fault of the model.
        if "cuda" in str(error) and "cpu" in str(error):
            return (
                f"The model keeps a tensor on the CPU that meets GPU tensors{user_line(error, file)}, so it cannot "
                "run on a GPU. Store it with register_buffer, keep layers in an nn.ModuleList, or make it with "
                "device=x.device."
            )
    return None
