"""Finding, without a GPU, what would keep a model from moving between devices."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from devicebench.fast.forward import Loss, Objective
from devicebench.fast.nested import mapped
from devicebench.models.user_file import user_line, user_line_among

OWN_DEVICE_FIX = (
    "devicebench moves the model and the batches to each device: remove .cuda() and .to(device), and make new "
    "tensors with device=x.device."
)


class HardCodedCuda(BaseException):
    """Not an Exception, so that no other explanation is given for it."""


def _named_devices(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[str]:
    moves = func in (torch.Tensor.to, torch._C._nn._parse_to, torch.Tensor.type)
    targets = [kwargs.get("device"), *(args if moves else ())]
    return [str(target) for target in targets if isinstance(target, str | torch.device)]


class NoCuda(TorchFunctionMode):
    """Finds a hard-coded GPU whether or not this machine has one."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda or any("cuda" in name for name in _named_devices(func, args, kwargs)):
            raise HardCodedCuda
        return func(*args, **kwargs)


class NamedCpu(TorchFunctionMode):
    """Finds the first line that names the CPU, which is what `cuda if available else cpu` gives without a GPU."""

    def __init__(self, file: Path | None) -> None:
        super().__init__()
        self.file, self.where = file, ""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.where and "cpu" in _named_devices(func, args, kwargs):
            self.where = user_line_among(traceback.extract_stack(limit=2)[:1], self.file)
        return func(*args, **kwargs)


def stray_tensor(model: nn.Module, loss: Loss, batch: Any, file: Path | None) -> str | None:
    """Compute the loss on fake GPU tensors, to find one that `.to(device)` leaves behind."""

    def faked(leaf: Any) -> Any:
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="cuda") if torch.is_tensor(leaf) else leaf

    objective, named = Objective(model.train(), loss), NamedCpu(file)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            moved = mapped(faked, dict([*objective.named_parameters(), *objective.named_buffers()]))
            batch = mapped(faked, batch)
            with named:
                torch.func.functional_call(objective, moved, (batch,))
    except Exception as error:  # Fake tensors cannot run every model, and that is no fault of the model.
        if "cuda" in str(error) and "cpu" in str(error):
            if named.where:
                return f"The model chooses a device itself{named.where}, so it cannot run on all. {OWN_DEVICE_FIX}"
            return (
                f"The model keeps a tensor on the CPU that meets GPU tensors{user_line(error, file)}, so it cannot "
                "run on a GPU. Store it with register_buffer, keep layers in an nn.ModuleList, or make it with "
                "device=x.device."
            )
    return None
