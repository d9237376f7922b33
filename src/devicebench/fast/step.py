"""One training step. With no techniques it is the plain eager step of `baseline`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn

from devicebench.errors import suggest
from devicebench.fast.allocator import keep_memory
from devicebench.fast.batches import Batch, BatchSource
from devicebench.fast.graph import Replay, replays
from devicebench.fast.rewrite import REWRITES, NotRewritable, ViewsAsReshapes, rewritten
from devicebench.techniques import TECHNIQUES

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def layout_of(techniques: Iterable[str]) -> torch.memory_format:
    return torch.channels_last if "channels_last" in techniques else torch.contiguous_format


def lay_out(model: nn.Module, techniques: Iterable[str]) -> None:
    """Module.to would refuse a model that also has weights of five dimensions."""
    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=layout_of(techniques))


def forward_context(techniques: Iterable[str], device: torch.device) -> AbstractContextManager[Any]:
    """What a forward pass under these techniques must run in."""
    stack = ExitStack()
    for name in techniques:
        if name == "reshape_views":
            stack.enter_context(ViewsAsReshapes())
        elif name in HALF_TYPES:  # A graph cannot replay autocast's cache of cast weights.
            stack.enter_context(torch.autocast(device.type, HALF_TYPES[name], cache_enabled=False))
    return stack


class TrainStep:
    """Cross-entropy, backward and the optimizer, on the batches of one source.

    The model is moved to the source's device and trained in place. Making the step warms it up, and
    leaves the weights, buffers, optimizer state and torch's random state as they were.
    `wrap` may put the module in DistributedDataParallel or, with no techniques, in DataParallel.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: BatchSource,
        optimizer: Callable[..., torch.optim.Optimizer],
        options: Mapping[str, Any],
        *,
        techniques: Iterable[str] = (),
        label_smoothing: float = 0.0,
        wrap: Callable[[nn.Module], nn.Module] | None = None,
    ) -> None:
        self.techniques = tuple(techniques)
        for name in set(self.techniques) - set(TECHNIQUES):
            raise ValueError(f"'{name}' is not a technique. {suggest(name, TECHNIQUES)}")
        if "cuda_graph" in self.techniques and (wrap or "fused_optimizer" not in self.techniques):
            raise ValueError("cuda_graph needs fused_optimizer and a single device")
        if "fourier_conv" in self.techniques and HALF_TYPES.keys() & self.techniques:
            raise NotRewritable("fourier_conv needs fp32, as it rounds several times")
        self.batches, self.device = batches, batches.device
        self.model = model.to(self.device)
        self.mark: Callable[[str], None] = lambda phase: None
        """Called as each phase of a step ends, for instrumented passes."""
        self._label_smoothing = label_smoothing
        self._layout = layout_of(self.techniques)
        self._forward = self._fast_forward(wrap)
        self.optimizer = self._make_optimizer(optimizer, dict(options))
        self._lr: float = self.optimizer.defaults["lr"]
        self._scaler = torch.amp.GradScaler(self.device.type, enabled="fp16" in self.techniques)
        self._replays: dict[int, Replay] = {}
        # DDP regroups its buckets in the second step.
        self._warm_up(rounds=2 if wrap else 1)

    def __call__(self, batch: Batch, lr: float | None = None) -> torch.Tensor:
        """Returns the loss, on the device: reading it makes the host wait. A given `lr` holds from now on."""
        if lr is not None and lr != self._lr:
            self._lr = lr
            for group in self.optimizer.param_groups:
                group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], torch.Tensor) else lr
        if self._replays:
            loss = self._replays[batch.size](batch.tensors)
            self.mark("graph")
            return loss
        tensors = [tensor.to(self.device, non_blocking=True) for tensor in batch.tensors]
        self.mark("transfer")
        return self._work(tensors, batch.weight)

    def _work(self, tensors: Sequence[torch.Tensor], weight: float = 1.0) -> torch.Tensor:
        images, labels = self.batches.decode(tensors, self._layout)
        self.mark("loading")
        self.optimizer.zero_grad(set_to_none=True)
        with forward_context(self.techniques, self.device):
            loss = nn.functional.cross_entropy(self._forward(images), labels, label_smoothing=self._label_smoothing)
        if weight != 1:
            loss = loss * weight
        self.mark("forward")
        self._scaler.scale(loss).backward()
        self.mark("backward")
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.mark("optimizer")
        return loss.detach()

    def _fast_forward(self, wrap: Callable[[nn.Module], nn.Module] | None) -> Callable[..., torch.Tensor]:
        if "keep_memory" in self.techniques:
            keep_memory()
        if "cudnn_autotune" in self.techniques:
            torch.backends.cudnn.benchmark = True
        if "channels_last" in self.techniques:
            lay_out(self.model, self.techniques)
        module = self.model
        if rewrites := [name for name in REWRITES if name in self.techniques]:
            example = [tensor.to(self.device) for tensor in self.batches.examples()[0].tensors]
            with forward_context(self.techniques, self.device):
                module = rewritten(module, rewrites, self.batches.decode(example, self._layout)[0])
        module = wrap(module) if wrap else module
        return torch.compile(module, dynamic=False) if "compile" in self.techniques else module

    def _make_optimizer(
        self, make: Callable[..., torch.optim.Optimizer], options: dict[str, Any]
    ) -> torch.optim.Optimizer:
        if "fused_optimizer" in self.techniques:
            options["fused"] = True
        optimizer = make([parameter for parameter in self.model.parameters() if parameter.requires_grad], **options)
        if "cuda_graph" in self.techniques:
            for group in optimizer.param_groups:
                # A graph freezes Python numbers, so the learning rate must live on the device.
                group["lr"] = torch.tensor(group["lr"], device=self.device)
                if "capturable" in group:
                    group["capturable"] = self.device.type == "cuda"
        return optimizer

    def _warm_up(self, rounds: int) -> None:
        start = self.state()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            examples = self.batches.examples()
            for batch in examples * rounds:
                self(batch)
            if "cuda_graph" in self.techniques:
                self._replays = replays(self._work, examples, self.device)
                for batch in examples:  # A graph's first launch uploads it.
                    self(batch)
        self.restore(start)

    def state(self) -> dict[str, Any]:
        """A copy, on the CPU, of all that a step changes."""

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to("cpu", copy=True)

        return {
            "model": [copy(tensor) for tensor in self._model_tensors()],
            "optimizer": [
                {
                    key: copy(value)
                    for key, value in self.optimizer.state.get(parameter, {}).items()
                    if value is not None
                }
                for parameter in self.optimizer.param_groups[0]["params"]
            ],
            "scaler": self._scaler.state_dict(),
        }

    @torch.no_grad()
    def restore(self, state: Mapping[str, Any]) -> None:
        """In place, because a graph holds the addresses. For SGD and Adam, zeroed state is fresh state."""
        for tensor, saved in zip(self._model_tensors(), state["model"], strict=True):
            tensor.copy_(saved)
        for parameter, saved in zip(self.optimizer.param_groups[0]["params"], state["optimizer"], strict=True):
            current = self.optimizer.state[parameter]
            for key in saved.keys() - current.keys():  # Its first gradient came after the warm-up.
                on_host = key == "step" and "fused_optimizer" not in self.techniques
                current[key] = saved[key].to("cpu" if on_host else self.device, copy=True)
            for key, value in current.items():
                if value is not None:
                    value.copy_(saved[key]) if key in saved else value.zero_()
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _model_tensors(self) -> list[torch.Tensor]:
        return [*self.model.parameters(), *self.model.buffers()]
