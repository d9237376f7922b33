"""The tuner for serving at one batch size. Each technique is checked against the eager model, and most are timed."""

import time

from devicebench.config.settings import Device
from devicebench.config.techniques import SERVING_TECHNIQUES, Chosen, NotApplicable, Technique
from devicebench.devices import memory
from devicebench.measure.requests import Requests
from devicebench.measure.server import MakeServer, Server
from devicebench.measure.serving_verifier import ServingVerifier
from devicebench.measure.tuner import HALF_PRECISIONS, Tuner
from devicebench.measure.tuning_trials import time_alone, time_ratio
from devicebench.tasks.workload import Workload

TRIAL_SECONDS = 0.5


class Answering:
    """A server in a trial. Its step is one pass through all requests, and the first warms it up."""

    def __init__(self, requests: Requests, server: Server) -> None:
        self._requests, self._server = requests, server
        self.step_seconds = self.time(1)

    def time(self, steps: int) -> float:
        return sum(self._requests.latencies(self._server, steps)) / steps


class ServingTuner(Tuner[Server]):
    """A tuner of the server for some requests. It starts no trial once `budget_seconds` have passed."""

    timed_unit = "a request"

    def __init__(
        self, work: Workload, device: Device, requests: Requests, make_server: MakeServer, budget_seconds: float
    ) -> None:
        self.requests = requests
        self.make_server = make_server
        self.deadline = time.perf_counter() + budget_seconds
        with memory.limited(memory.usable_bytes(device)):
            verifier = ServingVerifier(requests, make_server, on_gpu=work.runtime.is_accelerator)
        super().__init__(work, device, SERVING_TECHNIQUES, verifier.verify_last)

    def _refuse_unmet_needs(self, technique: Technique) -> None:
        super()._refuse_unmet_needs(technique)
        for other in self.plan.techniques:
            if other in HALF_PRECISIONS and other in technique.excludes:
                raise NotApplicable(f"{technique.name} does not go with {other}")

    def _add(self, technique: Technique) -> None:
        is_timed = technique.chosen not in (Chosen.ALWAYS, Chosen.IN_MIXED)
        if is_timed and time.perf_counter() > self.deadline:
            raise NotApplicable("tune_budget leaves no time for a trial")
        with memory.limited(memory.usable_bytes(self.device)):
            challenger = self._verify_with(technique)
        techniques = challenger.techniques
        if is_timed:
            if self.work.has_small_model:
                ratio = time_ratio(Answering(self.requests, challenger), self._holder(), TRIAL_SECONDS)
            else:
                seconds = time_alone(Answering(self.requests, challenger), TRIAL_SECONDS)
                del challenger  # Two servers might not fit in memory.
                ratio = seconds / time_alone(self._holder(), TRIAL_SECONDS)
            self._refuse_unless_fast_enough(technique, ratio)
        self.plan.techniques = techniques

    def _holder(self) -> Answering:
        return Answering(self.requests, self.make_server(self.plan.techniques))
