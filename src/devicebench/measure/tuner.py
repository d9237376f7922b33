"""The tuner, which training and serving share. It tries a table's techniques in turn, each on top of those it kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from devicebench.config.settings import Device
from devicebench.config.techniques import Chosen, Effect, Need, NotApplicable, Technique, that_change, why_dropped
from devicebench.measure.tuning_trials import LEAST_GAIN
from devicebench.records import Plan
from devicebench.tasks.workload import Workload

HALF_PRECISIONS = that_change(Effect.PRECISION)
"""The names of the techniques that compute in 16 bits."""

Verified = TypeVar("Verified")
"""The value that a verifier returns for techniques that have passed."""


class Tuner(ABC, Generic[Verified]):
    """A tuner, given a table of techniques and a verifier. A subclass says how one technique is timed and kept.

    The verifier gets the names of the techniques so far, followed by a new one, and raises if that changes the result.
    """

    timed_unit: str
    """The thing that a trial times, as in "a step"."""
    fatal_errors: tuple[type[Exception], ...] = ()
    """The errors that end the tuning, since no technique is to blame for them."""

    def __init__(
        self, work: Workload, device: Device, table: Iterable[Technique], verify: Callable[[list[str]], Verified]
    ) -> None:
        self.work = work
        self.device = device
        self.table = list(table)
        self.verify = verify
        self.plan = Plan()

    def choose(self, names: Sequence[str], *, mixed: bool, pinned: bool = False) -> Plan:
        """Try the named techniques in the table's order. Return those kept, and why each other one was dropped.

        `pinned` says that the user named them. Only then does a 16-bit type among the names count.
        """
        self.plan = Plan(pinned=pinned)
        wanted = set(names) - HALF_PRECISIONS
        if mixed:
            half = self._half_precision(names)
            if half:
                wanted.add(half)
            else:
                self.plan.dropped["bf16"] = "this CPU has no bf16 instructions, so mixed runs in fp32, like tuned"
        for technique in self.table:
            if technique.name not in wanted or technique.chosen is Chosen.AS_HELPER:
                continue
            kept_so_far = list(self.plan.techniques)
            try:
                self._try(technique)
            except self.fatal_errors:
                raise
            except Exception as error:  # Any model may meet any technique. The model has worked without this one.
                self.plan.techniques = kept_so_far
                self.plan.dropped[technique.name] = why_dropped(error)
        return self.plan

    def _half_precision(self, names: Sequence[str]) -> str | None:
        """Return the 16-bit type that the user pinned, or else the device's own, if it has one."""
        if self.plan.pinned:
            for name in names:
                if name in HALF_PRECISIONS:
                    return name
        return self.work.runtime.half_precision()

    def _try(self, technique: Technique) -> None:
        """Add a technique to the plan, or raise the reason why it is not used."""
        self._refuse_unmet_needs(technique)
        self._add(technique)

    def _refuse_unmet_needs(self, technique: Technique) -> None:
        """Raise NotApplicable if the device or the model lacks something that the technique needs."""
        if self.device.kind not in technique.kinds:
            if self.work.runtime.is_accelerator:
                raise NotApplicable("it is for CPUs")
            raise NotApplicable("it needs a GPU")
        for need in technique.needs:
            if not self._is_met(need):
                raise NotApplicable(need.value)

    def _is_met(self, need: Need) -> bool:
        """Return whether the model meets a need. Needs that concern only training count as met here."""
        check = self.work.check
        if need is Need.FIXED_SHAPES:
            return check.fixed_shapes
        if need is Need.CONVOLUTIONS:
            return check.has_convolutions
        if need is Need.NO_VALUES_KEPT_IN_PYTHON:
            return not check.draws_on_host
        return True

    @abstractmethod
    def _add(self, technique: Technique) -> None:
        """Verify a technique, time it if it may lose, and add it to the plan. Raise if it fails or loses."""

    def _verify_with(self, technique: Technique) -> Verified:
        """Verify the plan so far with one more technique, and return what the verifier gives.

        A model that calls `view` may fail under channels_last, and is then verified again with reshape_views.
        """
        techniques = [*self.plan.techniques, technique.name]
        try:
            return self.verify(techniques)
        except RuntimeError as error:
            if technique.name != "channels_last" or "view" not in str(error):
                raise
        return self.verify([*techniques, "reshape_views"])

    def _refuse_unless_fast_enough(self, technique: Technique, ratio: float) -> None:
        """Raise NotApplicable if a technique has lost its trial. `ratio` is the time with it over the time without."""
        highest_ratio = 1 - LEAST_GAIN
        if technique.chosen is Chosen.UNLESS_SLOWER:
            highest_ratio = 1 + LEAST_GAIN
        if ratio > highest_ratio:
            raise NotApplicable(f"{self.timed_unit} took {ratio:.0%} of the time without it")


def without_half_precision(techniques: Sequence[str]) -> list[str]:
    """Return the techniques that leave the precision alone. These can be verified strictly, and 16 bits cannot."""
    return [name for name in techniques if name not in HALF_PRECISIONS]
