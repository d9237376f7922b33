"""The tuner for training steps, which weighs the time of each trial against the time of the whole run."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from devicebench.config.settings import Device
from devicebench.config.techniques import TECHNIQUES, Chosen, Effect, Need, NotApplicable, Technique, that_change
from devicebench.devices import hardware, memory
from devicebench.errors import UserError, attempt
from devicebench.fast.source import BatchSource
from devicebench.fast.stopwatch import clock
from devicebench.measure import compiling
from devicebench.measure.loader_workers import refuse_unless_workers_are_safe
from devicebench.measure.room import has_room_for_two, is_bounded, make_room
from devicebench.measure.tuner import Tuner
from devicebench.measure.tuning_trials import Contender, least_trial_seconds, loading_seconds, time_alone, time_ratio
from devicebench.measure.verifier import Verifier
from devicebench.tasks.workload import Workload

TRIAL_SHARE = 0.1
"""The largest share of one whole run's time that trials may take."""
RESIDENT_SHARE = 1 / 3
"""The largest share of the free memory that the training set may take. The rest is for activations."""
LEAST_LOADING_SHARE = 0.05


class TrainingTuner(Tuner[list[str]]):
    """A tuner of a workload's training step, at a batch size that may be smaller than the run's."""

    timed_unit = "a step"
    fatal_errors = (UserError,)

    def __init__(self, whole_run: Workload, device: Device, batch_size: int) -> None:
        work = replace(whole_run, order=replace(whole_run.order, batch_size=batch_size))
        self.whole_run = whole_run
        self.sources: dict[frozenset[str], BatchSource] = {}
        """The latest source of batches, under the techniques that shaped it."""
        self.holder: Contender | None = None
        """The step with the techniques so far, where there is room to keep it."""
        self.step_seconds: float | None = None
        """The time of a step with the techniques so far, once it has been timed at the real batch size."""
        self.trial_seconds = 0.0
        """The time that trials have taken so far."""
        with _within_memory_limit(work, device):
            self.verifier = Verifier(work)
            super().__init__(work, device, TECHNIQUES.values(), self.verifier.verify_last)
            # On a CPU the verifier's batches are small, so it has not shown that the plain step fits.
            if memory.resident_limit(device):
                self._contender([])

    def _try(self, technique: Technique) -> None:
        with _within_memory_limit(self.work, self.device):
            super()._try(technique)

    def _is_met(self, need: Need) -> bool:
        if need is Need.ONE_DEVICE:
            return not self.device.parallel
        if need is Need.WHOLE_BATCHES:
            return self.work.order.micro_batches == 1
        if need is Need.LOADER:
            return self._source(self.plan.techniques).has_loader
        return super()._is_met(need)

    def _refuse_unmet_needs(self, technique: Technique) -> None:
        super()._refuse_unmet_needs(technique)
        if self.work.check.changes_its_data and Effect.BATCHES in technique.changes:
            raise NotApplicable("training changes something that the dataset reads")
        if technique.name == "prefetch":
            refuse_unless_workers_are_safe(self.work.task)
        if technique.name == "resident":
            self._refuse_unless_resident_pays()

    def _refuse_unless_resident_pays(self) -> None:
        """Raise NotApplicable unless the training set is all read, fits in memory and stays the same."""
        size = self.work.task.resident_bytes()
        free = self.work.runtime.free_memory_bytes()
        if not self.work.experiment.kind.has_prepared_data:
            # Each process reads its items into the host's memory first.
            free = min(free, hardware.free_memory_bytes() // self.device.processes)
            if self.whole_run.order.ends_early:
                raise NotApplicable("the run reads only part of the training set")
        if size > RESIDENT_SHARE * free:
            raise NotApplicable(
                f"the training set takes {size / 1e9:.1f} GB of {free / 1e9:.1f} GB free, so it is streamed"
            )
        self._source(["resident"])  # Only reading every item shows that none of them changes.

    def _add(self, technique: Technique) -> None:
        if self.plan.pinned or technique.chosen in (Chosen.ALWAYS, Chosen.IN_MIXED):
            self._add_without_trial(technique)
        elif technique.name == "compile":
            self._refuse_unless_compiling_may_pay()
            self._add_by_trial(technique)
        elif self._has_time_for_a_trial():
            if technique.name == "prefetch":
                self._refuse_unless_loading_matters()
            self._add_by_trial(technique)
        elif technique.chosen is Chosen.UNLESS_SLOWER:
            self._add_without_trial(technique)
        else:
            raise NotApplicable("the run is too short to repay a trial, or tune_budget too small for one")

    def _add_without_trial(self, technique: Technique) -> None:
        """Add a technique if it is verified and fits in memory."""
        self.holder = None
        self.step_seconds = None
        techniques = self._verify_with(technique)
        # Memory may run out only beside the resident data, and at the real batch size.
        if is_bounded(self.work) or Effect.MEMORY in technique.changes:
            contender = self._contender(techniques)
            self._score_beside(contender)
            self._hold(contender)
        self.plan.techniques = techniques

    def _add_by_trial(self, technique: Technique) -> None:
        """Add a technique if it is verified, fits in memory, and is fast enough against the techniques so far."""
        techniques = self._verify_with(technique)
        started = time.perf_counter()
        seconds = (self._budget_seconds() - self.trial_seconds) / 2
        if has_room_for_two(self.work):
            challenger = self._contender(techniques)
            if not self.holder:
                self.holder = self._contender(self.plan.techniques)
            ratio = time_ratio(challenger, self.holder, seconds)
        else:
            self.step_seconds = time_alone(self._contender(self.plan.techniques), seconds)
            challenger = self._contender(techniques)
            ratio = time_alone(challenger, seconds) / self.step_seconds
        self.trial_seconds += time.perf_counter() - started

        self._refuse_unless_fast_enough(technique, ratio)
        if technique.name == "compile":
            compiling.refuse_unless_repaid(challenger.setup_seconds, (1 - ratio) * self._run_seconds())
        self._score_beside(challenger)
        self.plan.techniques = techniques
        self._hold(challenger)

    def _refuse_unless_loading_matters(self) -> None:
        """On a CPU, workers take the step's own cores. A trial is too short to show it, as they load between turns."""
        if self.work.runtime.is_accelerator or self.work.experiment.workers:  # The user may know of a rare slow batch.
            return
        share = loading_seconds(self._source(self.plan.techniques)) / self._estimated_step_seconds()
        if share < LEAST_LOADING_SHARE:
            raise NotApplicable(f"loading takes only {share:.1%} of a step")

    def _refuse_unless_compiling_may_pay(self) -> None:
        """Weigh compiling by itself, since it costs far more than other trials and can save far more."""
        if self.step_seconds is None:
            self._hold(self._contender(self.plan.techniques))
        budget_left = self.work.experiment.tune_budget - self.trial_seconds
        compiling.refuse_unless_worth_a_trial(self.work.check.layers, self._run_seconds(), budget_left)

    def _source(self, techniques: Sequence[str]) -> BatchSource:
        """Return the source of batches for these techniques. Only the latest is kept, as it may hold all the data."""
        key = frozenset(that_change(Effect.BATCHES).intersection(techniques))
        if key not in self.sources:
            self.sources = {key: self.work.batches(0, techniques)}
        return self.sources[key]

    def _contender(self, techniques: Sequence[str]) -> Contender:
        """Build a step with these techniques on a new model, and warm it up."""
        make_room(self.work)
        if "compile" in techniques:
            torch.compiler.reset()  # A run's set-up finds only what is cached on disk.
        model = self.work.model(seed=0)
        source = self._source(techniques)
        started = time.perf_counter()
        step = self.work.step(model, source, techniques)
        step.warm_up()
        return Contender(step, setup_seconds=clock(step.device) - started)

    def _score_beside(self, contender: Contender) -> None:
        """Score one batch, to see that it fits beside the step.

        A run scores between its epochs, and cannot use the memory that a graph or resident data holds.
        """
        if is_bounded(self.work):
            predictor = self.work.predictor(contender.step.model, contender.step.techniques)
            with attempt(UserError):  # Only a lack of memory is the technique's fault.
                predictor.scores(predictor.sample(predictor.batch_size))

    def _hold(self, contender: Contender) -> None:
        """Note the time of the step with the techniques so far, and keep it for the next trial if there is room."""
        self.step_seconds = contender.step_seconds
        self.holder = None
        if has_room_for_two(self.work):
            self.holder = contender

    def _estimated_step_seconds(self) -> float:
        """Return the step's time as it was measured, or else as the verifier estimated it."""
        return self.step_seconds or self.verifier.step_seconds

    def _run_seconds(self) -> float:
        """Return the whole run's time. Whoever times a part of it with time_limit wants techniques for all of it."""
        return self.whole_run.steps * self._estimated_step_seconds()

    def _budget_seconds(self) -> float:
        """Return the time that all trials together may take."""
        return min(self.work.experiment.tune_budget, TRIAL_SHARE * self._run_seconds())

    def _has_time_for_a_trial(self) -> bool:
        """Return whether a trial fits in the budget. If an estimate says that it may, the step is timed first."""
        if self.step_seconds is None and self._budget_seconds() >= least_trial_seconds(self.verifier.step_seconds):
            self._hold(self._contender(self.plan.techniques))  # The verifier's estimate came from small batches.
        return least_trial_seconds(self._estimated_step_seconds()) <= self._budget_seconds() - self.trial_seconds


def _within_memory_limit(work: Workload, device: Device) -> AbstractContextManager[None]:
    """Free what the last step held, and return a context that enforces the device's memory_limit."""
    make_room(work)
    return memory.limited(memory.resident_limit(device))
