"""The functions that rules call: each job's command, inputs and resources."""

import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from devicebench.apptainer import CERTIFICATE_VARIABLES, host_certificates
from devicebench.errors import IN_IMAGE
from devicebench.files import is_writable
from devicebench.study.layout import RUN_OUTPUTS, SITE
from devicebench.study.model import Cell, Study
from devicebench.workflow import cluster, container

CELL = "{experiment}/{device}/{mode}/{fingerprint}"
FIRST = 10**6
"""The priority of what must precede every long job."""


class Wiring:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.image = container.image_link(study)

    def script(self, name: str, *arguments: str, on_host: bool = False, online: bool = False) -> Callable[..., str]:
        """The command that runs a stage. `arguments` may name wildcards."""
        code = self.study.layout.code(self.study.code).absolute()
        variables = [
            # Keep scripts/ off the import path, where it would shadow a user's train.py.
            "PYTHONSAFEPATH=1",
            "PYTHONUNBUFFERED=1",
            # A vocabulary made from a set must come out the same in every job.
            "PYTHONHASHSEED=0",
            *(f"{variable}={folder}" for variable, folder in self.study.weights_caches().items()),
        ]
        if not online:
            variables.append("HF_HUB_OFFLINE=1")
        elif self.study.image and host_certificates():
            variables += [f"{name}={container.CERTIFICATES.absolute()}" for name in CERTIFICATE_VARIABLES]
        # torch.compile hands this path to the compiler unquoted. Where that would break, it keeps its own folder.
        if is_writable(self.study.cache / "compiler") and not re.search(r"""[\s'"\\]""", str(self.study.cache)):
            variables.append(f"TORCHINDUCTOR_CACHE_DIR={self.study.cache / 'compiler'}")
        if self.study.image and not on_host:
            path = str(code)
            if self.study.image.settings.packages:
                path += f"{os.pathsep}{self.study.layout.packages(self.study.image.key).absolute() / SITE}"
            start = [
                "env",
                "-u",
                "PYTHONHOME",
                "PYTHONNOUSERSITE=1",
                f"PYTHONPATH={path}",
                f"{IN_IMAGE}=1",
                *variables,
                "python",
            ]
        else:
            path = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
            start = ["env", f"PYTHONPATH={path}", *variables, sys.executable]
        start += [str(code / "scripts" / f"{name}.py"), str(self.study.layout.frozen(self.study.key))]

        # Snakemake does not track a param that takes `resources`. This one changes with any
        # edit of the study, and must not be a reason to train again.
        def command(wildcards: Any, resources: Any) -> str:
            return shlex.join([*start, *(argument.format(**wildcards) for argument in arguments)])

        return command

    def cell(self, wildcards: Any) -> Cell:
        return self.study.cell(f"{wildcards.experiment}/{wildcards.device}/{wildcards.mode}")

    def image_manifest(self) -> list[Path]:
        return [self.study.layout.image(self.study.image.key)] if self.study.image else []

    def downloads(self) -> list[Path]:
        study = self.study
        datasets = [study.fetched(name) for name, dataset in study.datasets.items() if dataset.downloads]
        return datasets + [study.fetched_weights(name) for name, spec in study.experiments.items() if spec.published]

    def needs(self, output: Path, *stages: str) -> Callable[[Any], list[Path]]:
        """The image and the outputs of earlier stages, for the job that writes `output`.

        Snakemake redoes a job whose input is made again, even an ancient one. So a finished job does not
        ask for what is gone, and clearing the cache retrains nothing.
        """

        def inputs(wildcards: Any) -> list[Path]:
            paths = self.image_manifest() + [path for stage in stages if (path := self._output(stage, wildcards))]
            finished = Path(str(output).format(**wildcards)).exists()
            return [path for path in paths if not finished or path.exists()]

        return inputs

    def _output(self, stage: str, wildcards: Any) -> Path | None:
        study = self.study
        if stage == "fetch":
            needed = (
                study.datasets[wildcards.dataset].downloads and not study.prepared_entry(wildcards.dataset).exists()
            )
            return study.fetched(wildcards.dataset) if needed else None
        if stage == "size":
            experiment = study.datasets[wildcards.dataset].sized_for
            return study.fetched_weights(experiment) if experiment else None
        if stage == "weights":
            downloads = study.experiments[wildcards.experiment].published
            return study.fetched_weights(wildcards.experiment) if downloads else None
        if stage == "prepare":
            dataset = study.experiments[wildcards.experiment].settings.dataset
            return study.prepared(dataset) if dataset else None
        if stage == "check":
            return study.check(wildcards.experiment)
        cell = self.cell(wildcards)
        return study.layout.plan(cell.folder) if cell.is_tuned else None

    def runs(self, wildcards: Any) -> list[Path]:
        return [run / name for run in self.study.runs(self.cell(wildcards)) for name in RUN_OUTPUTS]

    def records(self) -> list[Path]:
        """Checkpoints are among them, so that one that is missing is trained again."""
        study = self.study
        runs = [run / name for cell in study.cells for run in study.runs(cell) for name in RUN_OUTPUTS]
        evaluations = [path for cell in study.cells for path in study.evaluations(cell).values()]
        return runs + evaluations + [study.probed(name) for name in study.devices if study.probe]

    def threads(self, wildcard: str) -> Callable[[Any], int]:
        return lambda wildcards: self.study.devices[wildcards[wildcard]].settings.threads or 1

    def resources(self, wildcard: str | None = None, *, whole: bool = True) -> dict[str, Any]:
        """For a timed job on the device that a wildcard names, or else for light work.

        Unless `whole`, the job needs just one of the device's GPUs or processes.
        """

        def lookup(key: str) -> Callable[[Any], Any]:
            def value(wildcards: Any) -> Any:
                device = self.study.devices[wildcards[wildcard]].settings if wildcard else None
                if device and not whole:
                    device = device.model_copy(update={"count": 1})
                return cluster.request(self.study, device).get(key)

            return value

        asked = {key: lookup(key) for key in cluster.REQUESTS} if self.study.on_cluster else {}
        return {"machine": cluster.MACHINE if wildcard else 1, **asked}
