"""Following a command's log: first until its steady step is known, and then until all that recurs has been seen."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from devicebench.commands import explanations
from devicebench.commands.analysis import WARM_UP_SECONDS, Analysis, analyse
from devicebench.commands.course import Reading
from devicebench.commands.hook.devicebench_hook import log
from devicebench.commands.launch import Launched
from devicebench.commands.orders import Limits

PATIENCE_SECONDS = 600.0
PATIENCE_WITHOUT_A_CARD = 60.0
"""The longest wait for a step of a script whose CUDA calls were sent to the CPU."""
USUAL_TIME_LIMIT = 30.0
LONGEST_PRETENDED_STEP_SECONDS = 15.0
"""The longest step for which the look further is worth its time, where "fits" depends on it."""
PRETENDED_LOOK_SECONDS = 30.0
"""The most that this look is given there. It ends as soon as all has been seen."""
STEADY_SHARE = 0.7
"""The share of the time limit after which the rest is kept for the look further."""
SHORTEST_POLL_SECONDS = 0.05
POLL_SECONDS_WHILE_TIMING = 0.25
LONGEST_POLL_SECONDS = 1.0
OUR_SHARE_OF_A_CORE = 0.02
"""The share of a core that reading the log may take from the script."""
SIGNS_OF_NO_PLAIN_STEP = {"eval", "save", "compile"}


@dataclass
class Follower:
    command: Launched
    limits: Limits
    time_limit: float | None
    on_poll: Callable[[Analysis | None], None]
    """A function that is told of the steps so far. It raises if the command cannot be measured."""
    patience_seconds: float = PATIENCE_SECONDS
    is_pretended: bool = False
    """True on a pretended card, where the first rank only believes in the others."""
    ordered_at: float | None = None
    """The date at which the look further was ordered."""
    has_hurried: bool = False

    @property
    def patience(self) -> float:
        """Return the longest wait for a step."""
        if self.command.events.of_kind("sent to the cpu"):
            return min(self.patience_seconds, PATIENCE_WITHOUT_A_CARD)
        return self.patience_seconds

    @property
    def _limit(self) -> float:
        return self.time_limit or USUAL_TIME_LIMIT

    def until_steady(self, is_known: Callable[[Analysis], bool]) -> None:
        """Wait until the step is known and what comes soon by itself has come, or until the time is up."""

        def is_enough(analysis: Analysis) -> bool:
            seconds_left = self._seconds_left(analysis)
            if seconds_left is None:
                return False
            if seconds_left <= 0:
                return True
            if not analysis.steady or self._comes_soon(analysis, seconds_left):
                return False
            return is_known(analysis) or seconds_left < (1 - STEADY_SHARE) * self._limit

        self.until(is_enough)

    def look_further(self) -> None:
        """Order the look further, and wait until it has shown what it can, or until the time is up."""
        events = self.command.events
        analysis = analyse(events.of_kind("step"), is_final=True)
        if self.command.process.returncode is not None or not analysis or not analysis.steady:
            return
        steps_seconds = analysis.wall_seconds_of_a_step
        longest = LONGEST_PRETENDED_STEP_SECONDS if self.is_pretended else max(self._limit, 1.0) / 2
        self.has_hurried = self._may_hurry(analysis) and steps_seconds <= longest
        self.ordered_at = time.time()
        seconds = max(self._seconds_left(analysis) or 0.0, (1 - STEADY_SHARE) * self._limit) + 3 * steps_seconds
        deadline = self.ordered_at + max(seconds, WARM_UP_SECONDS, self.is_pretended * PRETENDED_LOOK_SECONDS)
        order = log.LOOK
        if self.has_hurried:
            order = log.READ_AND_HURRY if Reading(analysis, events).may_fill_a_cache else log.HURRY
        (self.command.scratch / log.LOOK_FURTHER).write_bytes(order)

        def has_seen_all(analysis: Analysis) -> bool:
            if time.time() > deadline:
                return True
            if not any(event["is_further"] for event in events.of_kind("workers")):
                return False
            if not self.has_hurried:
                return True
            reading = Reading(analysis, events)
            if order == log.READ_AND_HURRY and not analysis.steps[-1].is_further:  # It reads before it logs that step.
                return False
            can_be_cut = bool(reading.loader_epoch_steps)
            return not any(each.can_be_forced or (each.follows_epochs and can_be_cut) for each in reading.undecided)

        self.until(has_seen_all)

    def _may_hurry(self, analysis: Analysis) -> bool:
        """Return whether nothing can be lost or published by it, and whether no other rank would be left waiting."""
        is_alone = self.command.events.facts_by_process()[analysis.process]["processes"] == 1
        is_alone = is_alone or self.is_pretended
        return is_alone and bool(self.limits.mechanisms) and not self.limits.allows_network

    def until(self, is_enough: Callable[[Analysis], bool]) -> None:
        """Read the log until the command has ended, stalled or shown enough."""
        events = self.command.events
        steps, stepped_at = 0, time.time()
        poll_seconds = SHORTEST_POLL_SECONDS
        while not self.command.ends_within(poll_seconds) and not self._has_stalled(stepped_at):
            work_started = time.process_time()
            events.read_more()
            analysis = analyse(events.of_kind("step"), is_final=self.ordered_at is not None)
            self.on_poll(analysis)
            if analysis is None:
                explanations.raise_if_unwatchable(self.command)
            elif is_enough(analysis):
                return
            if len(events.of_kind("step")) > steps:
                steps, stepped_at = len(events.of_kind("step")), time.time()
            if analysis:
                poll_seconds = self._poll_seconds(time.process_time() - work_started)

    def _poll_seconds(self, work_seconds: float) -> float:
        """Return a wait that leaves the cores to the script. The look further is short, and so is followed closely."""
        seconds = max(work_seconds / OUR_SHARE_OF_A_CORE, POLL_SECONDS_WHILE_TIMING)
        if self.ordered_at is not None:
            seconds *= SHORTEST_POLL_SECONDS / POLL_SECONDS_WHILE_TIMING
        return min(seconds, LONGEST_POLL_SECONDS)

    def _has_stalled(self, stepped_at: float) -> bool:
        dates = [event["date"] for event in self.command.events.of_kind("sent to the cpu")]
        return bool(time.time() - max([stepped_at, *dates]) > self.patience)

    def _seconds_left(self, analysis: Analysis) -> float | None:
        """Return what is left of the time limit, or None while no step has been seen that could stand for the others.

        The limit runs from the first step, or from the last that was compiled, and leaves room for the warm-up.
        """
        steps = analysis.steps
        if len(steps) < log.EARLY_STEPS - 1 and all(step.signs & SIGNS_OF_NO_PLAIN_STEP for step in steps):
            return None
        compiling = [step.number for step in steps[: 2 * log.EARLY_STEPS] if "compile" in step.signs]
        after_compiling = steps[max(compiling, default=0) :]
        if not after_compiling:
            return None
        return after_compiling[0].started + WARM_UP_SECONDS + self._limit - time.time()

    def _comes_soon(self, analysis: Analysis, seconds_left: float) -> bool:
        """Return whether the time left will bring something that recurs, and that no hurry could bring sooner."""
        reading = Reading(analysis, self.command.events)
        may_hurry = self._may_hurry(analysis)
        for each in reading.undecided:
            can_be_hurried = each.can_be_forced or (each.follows_epochs and reading.loader_epoch_steps)
            seconds = (each.every_steps + 2 - reading.steps_seen) * analysis.wall_seconds_of_a_step
            if seconds < seconds_left and not (may_hurry and can_be_hurried):
                return True
        return False
