"""A cell's plan. Every technique in it was checked against the plain step; those that may lose were timed."""

import gc
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from devicebench.config.settings import Device
from devicebench.devices.runtime import free_memory_bytes, half_precision, open_device
from devicebench.devices.team import Team
from devicebench.errors import UserError, brief
from devicebench.fast.batches import BatchSource
from devicebench.fast.rewrite import REWRITES, NotRewritable
from devicebench.fast.step import HALF_TYPES
from devicebench.records import Plan
from devicebench.study.model import Cell, Study
from devicebench.tune.trials import Contender, least_trial_seconds, time_ratio
from devicebench.tune.verify import Differs, Verifier
from devicebench.workload.workload import Workload

# In the order of trying. The precision and the graph come before layouts, since they decide which layout wins.
CANDIDATES = [
    *("keep_memory", "cudnn_autotune", "resident", "fused_optimizer", "bf16", "fp16", "cuda_graph"),
    *("channels_last", "pool_first", "fourier_conv", "pad_channels", "compile"),
]
NOT_FOR = {"cpu": {"cudnn_autotune", "cuda_graph", "compile"}, "cuda": {"keep_memory", "fourier_conv"}}
"""Unless pinned, these are not even considered. On CPUs, compiling made the reference models slower.
cuDNN has Fourier convolutions of its own."""
NEVER_LOSE = {"keep_memory", "cudnn_autotune", "resident", "fused_optimizer", "pool_first"}
"""Not timed: the first two hold for the whole process, and the others only leave work out."""
USUALLY_WIN = {"channels_last", "cuda_graph"}
"""Used when there is no time for a trial."""
TRIAL_SHARE = 0.1
"""Of one run's time, the most that trials may take."""
COMPILE_SECONDS = 90.0
LEAST_GAIN = 0.02
RESIDENT_SHARE = 1 / 3
"""Of the free memory, the most that the images may take. The rest is for activations."""


def tune(study: Study, cell: Cell) -> None:
    device = study.devices[cell.device].settings
    # Several devices are tuned as one of them, on its share of the batch.
    opened = open_device(device.model_copy(update={"count": 1}))
    work = Workload.of(study, cell.experiment, Team(opened))
    plan = choose_plan(work, device, mixed=cell.mode == "mixed")
    plan.write(study.layout.plan(cell.folder))
    print(f"{cell.name}: using {', '.join(plan.techniques) or 'no techniques'}")
    for name, reason in plan.dropped.items():
        print(f"  not {name}: {reason}")


def choose_plan(work: Workload, device: Device, *, mixed: bool) -> Plan:
    if not work.experiment.epochs:
        return Plan()
    work.model(seed=0)  # What the model imports is off the clock, as in training.
    started = time.perf_counter()
    plan = Tuner(work, device, mixed).choose()
    plan.tune_seconds = time.perf_counter() - started
    return plan


class Tuner:
    def __init__(self, work: Workload, device: Device, mixed: bool) -> None:
        recipe = work.experiment
        self.steps = recipe.epochs * math.ceil(work.data.info.train_count / recipe.batch_size)
        share = {"batch_size": max(min(2, recipe.batch_size), math.ceil(recipe.batch_size / device.count))}
        self.work = replace(work, experiment=recipe.model_copy(update=share))
        self.device, self.mixed, self.pinned = device, mixed, recipe.plan
        self.plan = Plan(pinned=self.pinned is not None)
        self.verifier = Verifier(self.work)
        self.sources: dict[bool, BatchSource] = {}
        self.holder: Contender | None = None
        self.trial_seconds = 0.0

    def choose(self) -> Plan:
        wanted = set(CANDIDATES) - NOT_FOR[self.device.kind] if self.pinned is None else set(self.pinned)
        wanted -= set(HALF_TYPES)
        if self.mixed:
            if half := next((n for n in HALF_TYPES if n in (self.pinned or [])), half_precision(self.work.device)):
                wanted.add(half)
            else:
                self.plan.dropped["bf16"] = "this CPU has no bf16 instructions, so mixed runs in fp32, like tuned"
        for name in filter(wanted.__contains__, CANDIDATES):
            if reason := self._ruled_out(name) or self._try(name):
                self.plan.dropped[name] = reason
        return self.plan

    def _ruled_out(self, name: str) -> str | None:
        if name in ("cuda_graph", "cudnn_autotune") and self.device.kind != "cuda":
            return "it needs a GPU"
        if name == "keep_memory" and self.device.kind != "cpu":
            return "it is for CPUs"
        if name in ("cuda_graph", "compile") and self.device.parallel:
            return "it is not used on several devices"
        if name in ("cuda_graph", *REWRITES) and self.work.check.draws_on_host:
            return "it would freeze the random numbers that the model draws in Python"
        if name == "resident":
            size, free = self.work.data.train.images.nbytes, free_memory_bytes(self.work.device)
            if size > RESIDENT_SHARE * free:
                return f"the images take {size / 1e9:.1f} GB of {free / 1e9:.1f} GB free, so they are streamed"
        return None

    def _try(self, name: str) -> str | None:
        """Add the technique to the plan, or say why not."""
        try:
            if self.pinned is not None or name in NEVER_LOSE or name in HALF_TYPES:
                self._adopt(name)
                return None
            if self._has_time_for(name):
                # There may be room for one step on the GPU, though not for two side by side.
                with suppress(torch.OutOfMemoryError):
                    return self._trial(name)
            if name in USUALLY_WIN:
                self._adopt(name)
                return None
        except UserError:
            raise
        except (Differs, NotRewritable) as error:
            return str(error)
        except Exception as error:  # Any model may meet any technique, and then the plain step is the answer.
            return f"it fails on this model ({brief(error)})"
        return "the run is too short to repay a trial, or tune_budget or memory too small for one"

    def _adopt(self, name: str) -> None:
        self.holder = None
        self._release_memory()
        techniques = self._verified([*self.plan.techniques, name], name)
        # A GPU's memory may run out only beside the resident images, and the room for spectra at the real batch size.
        if self.device.kind == "cuda" or name == "fourier_conv":
            self.holder = self._contender(techniques)
        self.plan.techniques = techniques

    def _trial(self, name: str) -> str | None:
        self._release_memory()
        techniques = self._verified([*self.plan.techniques, name], name)
        started = time.perf_counter()
        challenger = self._contender(techniques)
        ratio = time_ratio(challenger, self._holder(), (self._budget() - self.trial_seconds) / 2)
        self.trial_seconds += time.perf_counter() - started
        if ratio > (1 if name in USUALLY_WIN else 1 - LEAST_GAIN):
            return f"a step took {ratio:.0%} of the time without it"
        self.plan.techniques, self.holder = techniques, challenger
        return None

    def _release_memory(self) -> None:
        if self.device.kind == "cuda":
            gc.collect()  # Steps hold cycles, and those hold the GPU's memory.

    def _verified(self, techniques: list[str], name: str) -> list[str]:
        try:
            self.verifier.verify(techniques)
            if name not in HALF_TYPES and HALF_TYPES.keys() & techniques:  # 16 bits allow only a loose check.
                self.verifier.verify([each for each in techniques if each not in HALF_TYPES])
            if name in ("channels_last", "reshape_views", *REWRITES):
                self.verifier.try_in_training_mode(techniques)
        except RuntimeError as error:
            if name != "channels_last" or "view" not in str(error):
                raise
            return self._verified([*techniques, "reshape_views"], "reshape_views")
        return techniques

    def _contender(self, techniques: Sequence[str]) -> Contender:
        resident = "resident" in techniques
        if resident not in self.sources:
            self.sources = {resident: self.work.batches(0, techniques)}
        return Contender(self.work.step(self.work.model(seed=0), self.sources[resident], techniques))

    def _holder(self) -> Contender:
        self.holder = self.holder or self._contender(self.plan.techniques)
        return self.holder

    def _step_seconds(self) -> float:
        return self.holder.step_seconds if self.holder else self.verifier.step_seconds

    def _budget(self) -> float:
        run_seconds = min(self.steps * self._step_seconds(), self.device.time_limit or math.inf)
        return min(self.work.experiment.tune_budget, TRIAL_SHARE * run_seconds)

    def _has_time_for(self, name: str) -> bool:
        if self.holder is None and self._budget() >= least_trial_seconds(self._step_seconds()):
            self._holder()  # The estimate so far came from small batches.
        cost = least_trial_seconds(self._step_seconds()) + COMPILE_SECONDS * (name == "compile")
        return cost <= self._budget() - self.trial_seconds
