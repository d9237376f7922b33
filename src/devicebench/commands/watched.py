"""All that one run of a command has shown, gathered from its log."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from devicebench.commands import explanations
from devicebench.commands.analysis import Analysis
from devicebench.commands.course import Reading
from devicebench.commands.events import Event, Events
from devicebench.commands.launch import Launched
from devicebench.commands.pauses import parts_of, stored_place, summed
from devicebench.commands.steps import batch_costs, workers_seconds
from devicebench.commands.wrappers import runs_only
from devicebench.devices.hardware import allowed_cpus
from devicebench.records import Noise, Sample
from devicebench.records.course import Course, Part
from devicebench.records.observation import LoaderCost, Observation, Precision
from devicebench.sandbox.looks import Looks

WATCHING_MATTERS = 0.2
"""The ratio of our own logging to a step, from which the rest of watching may show in the step's time."""
FROZEN_MATTERS = 0.2


@dataclass
class Watched:
    steady: Sample
    setup_seconds: float
    course: Course
    observation: Observation
    batch_size: int | None
    data_wait_share: float | None
    peak_memory_bytes: int
    """The highest peak of any rank: of what PyTorch reserved on a GPU, and of resident memory on the CPU."""
    facts: Event
    """What the first rank trains, and how."""
    cards: list[str]
    """The name of each rank's card."""
    looks: Looks | None
    """The paths that it used, or None if they were not noted."""

    @property
    def step_seconds(self) -> float:
        return self.steady.seconds / self.steady.steps

    @property
    def total_steps(self) -> int | None:
        """Return the steps of the whole command, where they are known."""
        length = self.course.length
        if not length or length.goes_on:
            return None
        return length.steps


def what_was_seen(reading: Reading, command: Launched, noise: Noise) -> Watched:
    analysis, events = reading.analysis, command.events
    facts = events.facts_by_process()[analysis.process]
    ranks = sorted(events.facts_by_process().values(), key=lambda each: each["rank"])
    batch_size = analysis.items_per_step and analysis.items_per_step * facts["processes"]
    steps = len(analysis.steady)
    observation = _observation(reading, command, facts)
    observation.watched_seconds = noise.core_seconds / len(allowed_cpus())
    watched = Watched(
        steady=Sample(
            seconds=analysis.timed_seconds, steps=steps, items=steps * (batch_size or 0), share=steps, noise=noise
        ),
        setup_seconds=reading.setup_seconds(observation.start_seconds),
        course=course_of(reading, command),
        observation=observation,
        batch_size=batch_size,
        data_wait_share=analysis.data_wait_share,
        peak_memory_bytes=max(each["peak_bytes"] for each in events.of_kind("memory")),
        facts=facts,
        cards=[rank["card"] for rank in ranks if rank["card"]],
        looks=events.looks(),
    )
    if not watched.cards:
        observation.workers_memory_bytes = max((each["own_bytes"] for each in events.of_kind("workers")), default=0)
        watched.peak_memory_bytes += observation.workers_memory_bytes
    if reading.has_ended and not reading.was_cut:
        _fit_to_the_clock(watched, events.of_kind("ending"), command)
    return watched


def course_of(reading: Reading, command: Launched) -> Course:
    """Return the course, which is only the first process's where the command may start others."""
    course = reading.course()
    facts_by_process = command.events.facts_by_process()
    facts = facts_by_process[reading.analysis.process]
    is_all = runs_only(command.argv, facts["program"])
    if reading.has_ended:
        is_all = len(facts_by_process) <= facts["processes"]
    if course.length and not course.length.goes_on and not is_all:
        course.length.goes_on = f"{Path(command.argv[0]).name} may start more Python processes than this one"
    return course


def _fit_to_the_clock(watched: Watched, endings: list[Event], command: Launched) -> None:
    """Have the parts of a run that was seen to its end add up to the time that it took."""
    if not endings or not watched.total_steps:
        return
    ended = endings[-1]["date"]
    whole = ended - command.started - command.events.held_seconds(command.started, ended)
    left = max(0.0, whole - watched.setup_seconds - watched.total_steps * watched.step_seconds)
    paused = watched.total_steps * watched.course.pause_seconds_per_step
    if paused > left:
        for pause in watched.course.pauses:
            pause.seconds *= left / paused
    watched.course.once_seconds = max(0.0, left - paused)


def _observation(reading: Reading, command: Launched, facts: Event) -> Observation:
    analysis, events = reading.analysis, command.events
    first = analysis.steady[0]
    pauses = [step for step in analysis.pauses if step.number > first.number]
    return Observation(
        steps_seen=reading.steps_seen,
        step_error=analysis.step_error,
        start_seconds=first.started - command.started - events.held_seconds(command.started, first.started),
        start_steps=first.number,
        pause_seconds=sum(map(reading.pauses.extra_seconds, pauses)),
        pause_count=len(pauses),
        ended_by_itself=reading.has_ended and not reading.was_cut,
        precision=_precision(facts),
        autocast_dtype=facts["autocast_dtype"],
        parts=parts_of_a_step(analysis),
        busy_seconds=fmean(step.busy_seconds for step in analysis.steady),
        loader=loader_of(reading),
        protection=command.mechanism,
        held_share=_held_share(analysis, events),
        notes=[*_notes_on_the_step(analysis, events, facts), *explanations.notes_on_limits(command)],
    )


def parts_of_a_step(analysis: Analysis) -> list[Part]:
    """Return the parts of a steady step. The wait for data is timed, and the rest is shared out as it was sampled."""
    samples = summed([step.samples for step in analysis.steady])
    wait_seconds = (analysis.data_wait_share or 0.0) * analysis.step_seconds
    of_data = {key: seconds for key, seconds in samples.items() if key[0] == "data"}
    of_others = {key: seconds for key, seconds in samples.items() if key[0] != "data"}
    parts = parts_of(of_others, analysis.step_seconds - wait_seconds)
    if wait_seconds:
        parts += parts_of(of_data, wait_seconds) or [Part(phase="data", seconds=wait_seconds)]
    return parts


def loader_of(reading: Reading) -> LoaderCost | None:
    steady = reading.analysis.steady
    if not reading.loader or not any(step.batches for step in steady):
        return None
    loader = LoaderCost(workers=max(step.workers for step in steady))
    loader.place = stored_place(reading.loader["place"])
    if loader.workers:
        busy_costs = batch_costs(reading.events.of_kind("fetch"), "busy")
        loader.seconds = loader.workers * reading.pauses.workers_seconds
        loader.busy_seconds = loader.workers * fmean(workers_seconds(step, busy_costs) for step in steady)
    else:
        loader.seconds = fmean(step.wait_seconds for step in steady)
        loader.busy_seconds = fmean(step.loading_busy_seconds for step in steady)
    return loader


def _notes_on_the_step(analysis: Analysis, events: Events, facts: Event) -> list[str]:
    notes = []
    for event in events.of_kind("sent to the cpu")[:1]:
        place = stored_place(event["place"])
        where = f" at {place}" if place else ""
        notes.append(f"The script names CUDA{where}. To time it on the CPU, we sent its CUDA calls there.")
    frozen_share = facts["frozen_parameters"] / max(1, facts["parameters"])
    if frozen_share > FROZEN_MATTERS:
        notes.append(f"{frozen_share:.0%} of its optimizer's parameters were frozen in the steps that were seen.")
    if fmean(step.own_seconds for step in analysis.steady) > WATCHING_MATTERS * analysis.step_seconds:
        notes.append("The step is so short that watching distorts it: alone, it is likely to be quicker.")
    return notes


def _held_share(analysis: Analysis, events: Events) -> float:
    """Return the share of the steps' time that went to the supervisor. In workers it counts as far as steps wait."""
    start, stop = analysis.steady[0].started, analysis.steady[-1].started
    if stop <= start:
        return 0.0
    share = min(1.0, events.held_seconds(start, stop) / (stop - start))
    workers = analysis.steady[0].workers
    if workers:
        return min(share / workers, analysis.data_wait_share or 0.0)
    return share


def _precision(facts: Event) -> Precision:
    if facts["dtype"] == "bfloat16":
        return "bf16"
    if facts["dtype"] == "float16":
        return "fp16"
    if facts["autocast_dtype"] in ("bfloat16", "float16"):
        return "amp"
    return "fp32"
