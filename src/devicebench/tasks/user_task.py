"""The task that a user's file defines."""

import copy
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset

from devicebench.config.experiment import Experiment
from devicebench.config.techniques import prefetch_workers
from devicebench.counts import size_of
from devicebench.errors import UserError, attempt
from devicebench.fast import DatasetBatches
from devicebench.fast.datasets import sampled_rows
from devicebench.fast.forward import Loss
from devicebench.fast.items import ItemReader
from devicebench.fast.nested import copied, leaves, to_device
from devicebench.fast.order import Order
from devicebench.fast.resident import estimated_bytes
from devicebench.fast.source import BatchSource
from devicebench.fast.step import MakeScheduler
from devicebench.fast.updates import MakeOptimizer
from devicebench.files import digest
from devicebench.records import DatasetInfo
from devicebench.tasks.modes import steady_training_mode
from devicebench.tasks.task import Assessment, LargestRow, Task, spread_over
from devicebench.tasks.task_file import TaskFile

HELD_OUT_SEED = 0
"""The seed under which test rows are read, so that their random numbers are the same in every evaluation."""
PARITY_VALUES = 1024
"""The values that are kept of each output of each batch. A language model's logits would fill the disk."""
SIGNATURE_ROWS = 8
MOST_SEARCHED_ROWS = 1_000_000
LIKE_ROWS = 20_000
SEARCH_SECONDS = 2.0
"""The search for the largest row ends after so many rows, so many of one size, or so many seconds."""


class UserTask(Task):
    """A task whose data, model and loss come from the functions of a task file."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.file = TaskFile(experiment)
        self.unit = self.file.unit
        self.schedule_by = self.file.schedule_by
        self._functions = self.file.functions
        self._whole_train, test = self.file.data()
        self.train = self.reader(self._whole_train)
        self.test = self.reader(test)
        train_count, test_count = len(self._whole_train), len(test)
        checksum = digest((train_count, test_count))
        self.info = DatasetInfo(train_count=train_count, test_count=test_count, checksum=checksum)
        self.has_own_metrics = "metrics" in self._functions
        self._sampler: Any = None
        self._sampled_rows = np.empty(0, np.int64)
        if "sampler" in self._functions:
            self._make_sampler()

    def _make_sampler(self) -> None:
        """Make the task's sampler, and check its rows. A sampler may count its epochs, so a second one is read."""
        with self.running("sampler()"):
            self._sampler = self._functions["sampler"](self._whole_train)
            second = self._functions["sampler"](self._whole_train)
            rows = sampled_rows(second, seed=0, epoch=0)
        self._sampled_rows = rows
        if not len(rows) or rows.min() < 0 or rows.max() >= self.info.train_count:
            raise UserError(f"sampler() must give indices of the training set, from 0 to {self.info.train_count - 1}.")

    @property
    def epoch_rows(self) -> int:
        if self._sampler is None:
            return len(self.train.dataset)
        return len(self._sampler)

    @property
    def training_loss(self) -> Loss:
        return self._functions["loss"]

    def data_objects(self) -> list[object]:
        return [self.train.dataset, self._functions.get("collate"), self._sampler]

    def draws_by_batch(self) -> bool:
        # The reader learns what draws random numbers by reading a batch.
        self.train[0, self.indices(spread_over(self.epoch_rows, SIGNATURE_ROWS))]
        return self.train.collate_draws or (self.train.reads_together and self.train.items_draw)

    def scheduler(self, steps: int, epoch_steps: int) -> MakeScheduler | None:
        if "scheduler" not in self._functions:
            return None
        lengths = {"steps": steps, "epoch_steps": epoch_steps}
        keywords = {key: lengths[key] for key in self.file.offered("scheduler")}
        return partial(self._functions["scheduler"], **keywords)

    def reader(self, dataset: Any) -> ItemReader:
        """Return a reader that makes batches of the dataset with the task's own `collate` and `count`."""
        return ItemReader(dataset, self._functions.get("collate"), self._functions.get("count"))

    def model(self, seed: int) -> nn.Module:
        return self.file.model(self._whole_train, seed)

    def optimizer(self, model: nn.Module) -> tuple[MakeOptimizer, dict[str, Any]]:
        if "optimizer" not in self._functions:
            return super().optimizer(model)
        return lambda _: self._functions["optimizer"](model), {}

    def batches(self, order: Order, device: torch.device, techniques: Sequence[str] | None) -> BatchSource:
        if techniques is None:
            workers = self.experiment.workers
        elif "prefetch" in techniques:
            workers = prefetch_workers(self.experiment.workers, torch.get_num_threads())
        else:
            workers = 0
        return DatasetBatches(
            self.train.dataset,
            collate=self._functions.get("collate"),
            count=self._functions.get("count"),
            sampler=self._sampler,
            device=device,
            resident="resident" in (techniques or ()),
            workers=workers,
            pin_memory=techniques is not None,
            timeout=self.loader_timeout,
            **order.options,
        )

    def resident_bytes(self) -> int:
        return estimated_bytes(self.train)

    def trained_on(self, rows: np.ndarray) -> Self:
        task = copy.copy(self)
        task.train = self.reader(Subset(self.train.dataset, self.indices(rows)))
        task._sampler = None
        return task

    def indices(self, positions: np.ndarray) -> list[int]:
        """Return the training set's indices for these of an epoch's rows. A sampler may leave some out on purpose."""
        if self._sampler is None:
            return positions.tolist()
        return self._sampled_rows[positions].tolist()

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return self._functions["loss"](model, batch)

    def held_out_loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        """Return the loss on a held-out batch, in training mode if the loss works only there."""
        if not self.loss_needs_training_mode:
            return self.loss(model, batch)
        with steady_training_mode(model):
            return self.loss(model, batch)

    def held_out(self, rows: np.ndarray) -> tuple[Any, float]:
        batch, count = self.test[HELD_OUT_SEED, rows.tolist()]
        if count is None:
            return batch, len(rows)
        return batch, count

    def decode(self, held_out: Any, device: torch.device, layout: torch.memory_format) -> Any:
        return to_device(held_out, device)

    def assess(self, model: nn.Module, batch: Any) -> Assessment:
        means = {"loss": float(self.held_out_loss(model, copied(batch)))}
        if "metrics" in self._functions:
            means = self._numbers("metrics", self._functions["metrics"](model, batch)) | means
        return Assessment(means)

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        if "summarize" not in self._functions:
            return means
        return means | self._numbers("summarize", self._functions["summarize"](dict(means)))

    def _numbers(self, function: str, returned: Any) -> dict[str, float]:
        """Return what the named function returned as floats by name, or raise if it is anything else."""
        try:
            if isinstance(returned, Mapping):
                return {str(name): float(value) for name, value in returned.items()}
        except (TypeError, ValueError, RuntimeError):
            pass
        raise UserError(
            f'{function}() of {self.file.path.name} must return single numbers by name, as in {{"mae": 0.1}}.'
        )

    def predict(self, model: nn.Module, batch: Any) -> Any:
        return self._functions.get("predict", self.held_out_loss)(model, batch)

    def scoring_functions(self) -> list[Callable[[nn.Module, Any], Any]]:
        functions: list[Callable[[nn.Module, Any], Any]] = [self.held_out_loss]
        for name in ("metrics", "predict"):
            if name in self._functions:
                functions.append(self._functions[name])
        return functions

    def sample_outputs(self, model: nn.Module, batch: Any) -> torch.Tensor:
        """Return a sample of the floating-point values that `predict` gives, or the loss if it gives none.

        Whole numbers are left out, since rounding can flip one.
        """
        outputs = []
        for leaf in leaves(self.predict(model, copied(batch))):
            if torch.is_tensor(leaf) and leaf.is_floating_point() and leaf.numel():
                outputs.append(leaf)
        if not outputs:
            outputs.append(self.held_out_loss(model, batch))
        samples = []
        for output in outputs:
            flat = output.flatten()
            samples.append(flat[spread_over(len(flat), PARITY_VALUES)].float())
        values = torch.cat(samples)
        return values.masked_fill(values.isneginf(), 0)  # Masked logits are minus infinity.

    def largest_row(self, *, held_out: bool = False) -> LargestRow:
        reader, count = (self.test, self.info.test_count) if held_out else (self.train, self.epoch_rows)
        rows = np.random.default_rng(0).choice(count, min(count, MOST_SEARCHED_ROWS), replace=False)
        indices = rows.tolist() if held_out else self.indices(rows)
        sizes: dict[int, int] = {}
        seen_sizes: set[int] = set()
        deadline = time.perf_counter() + SEARCH_SECONDS
        for row, index in zip(rows.tolist(), indices, strict=True):
            sizes[row] = size_of(row_alone(reader, index))
            seen_sizes.add(sizes[row])
            if time.perf_counter() > deadline or (len(sizes) >= LIKE_ROWS and len(seen_sizes) == 1):
                break
        return LargestRow(max(sizes, key=lambda row: sizes[row]), len(sizes) / count if len(seen_sizes) > 1 else 1)

    def signature(self) -> list[float]:
        signature = []
        for reader in (self.train, self.test):
            for row in spread_over(len(reader.dataset), SIGNATURE_ROWS).tolist():
                batch = row_alone(reader, row)
                signature.append(sum(map(_magnitude, leaves(batch))))
        return signature


def row_alone(reader: ItemReader, row: int) -> Any:
    """Return a batch of this one row, or None if `collate` fails on it, which is no fault of the task."""
    with attempt(Exception):
        batch, _ = reader[HELD_OUT_SEED, [row]]
        return batch
    return None


def _magnitude(leaf: Any) -> float:
    """Return a number that stands for one part of a batch in the data's signature."""
    if isinstance(leaf, torch.Tensor):
        if leaf.dtype == torch.bool:
            return float(leaf.sum())
        return float(leaf.abs().double().nan_to_num(0, 0, 0).sum())
    if isinstance(leaf, list):
        return sum(map(_magnitude, leaf))
    if isinstance(leaf, str):
        return zlib.crc32(leaf.encode(errors="replace")) % 100
    return 0
