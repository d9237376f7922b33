"""One start of Snakemake: loading the study, freezing it, and the first and last words."""

import argparse
import gc
import inspect
import os
import shlex
import sys
import warnings
from pathlib import Path
from typing import Any

from devicebench import apptainer
from devicebench.config.load import load_settings
from devicebench.errors import UserError, error_text
from devicebench.stage import explain
from devicebench.study.code import CHECKOUT, PIPELINE, copy_code
from devicebench.study.devices import Host
from devicebench.study.layout import PAGES, RESULTS_RECORD, TABLES, conclusion
from devicebench.study.model import Study
from devicebench.study.published import FetchedWeights
from devicebench.study.resolve import resolve
from devicebench.workflow import container
from devicebench.workflow.cluster import MACHINE

QUICK_STUDY = PIPELINE / "config" / "config.yaml"


def load_study(workflow: Any, config: dict[str, Any]) -> Study:
    """Resolve the study or, in a job that Snakemake spawned, read the frozen one."""
    # The graph of jobs is a mass of long-lived objects, which the collector would scan again and again.
    gc.freeze()
    gc.set_threshold(100_000)
    try:
        study = _resolve(workflow) if workflow.is_main_process else Study.model_validate(config)
        if study.image:
            container.set_environment(study)
    except (UserError, OSError) as error:
        print(error_text(explain(error)), file=sys.stderr, flush=True)
        # Snakemake puts a traceback around every exception, SystemExit included. Nothing is open yet.
        os._exit(1)
    # Snakemake's own, whenever it spawns a `run` job.
    warnings.filterwarnings("ignore", "coroutine 'InputFiles", RuntimeWarning)
    workflow.register_resource("machine", MACHINE)
    return study


def _resolve(workflow: Any) -> Study:
    given = workflow.config_settings
    settings = load_settings(given.configfiles or [QUICK_STUDY], given.config)
    arguments = _arguments()
    on_cluster = arguments.executor not in ("local", "dryrun", "touch")
    in_container = any(method.name == "APPTAINER" for method in workflow.deployment_settings.deployment_method)
    study = resolve(settings, Host.here(max(workflow.cores, arguments.jobs or 1), on_cluster, in_container))
    if in_container:
        apptainer.program()
    _forget_lost_cache_entries(study)
    # Spawned jobs are handed these two, and would read the live study file again.
    given.configfiles, given.config_args = [study.layout.frozen(study.key).absolute()], []
    return study


def _arguments() -> argparse.Namespace:
    """Snakemake's parsed command line and profiles. It tells a Snakefile its executor no other way."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "args_to_api":
        frame = frame.f_back
    return frame.f_locals["args"] if frame else argparse.Namespace(executor="local", jobs=None)


def _forget_lost_cache_entries(study: Study) -> None:
    """A manifest whose entry was deleted must be made again, if a job needs it."""
    entries = {study.prepared(name): study.prepared_entry(name) for name in study.datasets}
    entries |= {study.fetched(name): dataset.source for name, dataset in study.datasets.items()}
    if study.image:
        entries[study.layout.image(study.image.key)] = study.image.path
    if study.image and study.image.settings.packages and study.image.path.exists():
        entries[study.layout.image(study.image.key)] = study.layout.packages(study.image.key)
    for name in study.experiments:
        if (fetched := study.fetched_weights(name)).exists():
            needed = [study.pin(name), *FetchedWeights.read(fetched).entries]
            if not all(path.exists() for path in needed):
                fetched.unlink()
    for manifest, entry in entries.items():
        if not entry.exists():
            manifest.unlink(missing_ok=True)


def start(study: Study, workflow: Any) -> None:
    """Freeze the study and our code, and say what is about to happen."""
    try:
        copy_code(study.layout.code(study.code))
        study.write(study.layout.frozen(study.key))
        if study.image:
            container.link_image(study)
    except OSError as error:
        sys.exit(error_text(explain(error)))
    jobs = [job.rule.name for job in workflow.dag.needrun_jobs()]
    if "aggregate" not in jobs:
        return
    study.write(study.layout.latest)
    # From here on the old report is out of date, and must not outlive an interruption.
    folder = study.layout.report
    for stale in [*folder.glob(".study-*"), *(folder / name for name in (*PAGES, *TABLES, RESULTS_RECORD))]:
        stale.unlink(missing_ok=True)
    total = len(study.cells) * study.repeats
    print(
        f"\nThis study has {total} run{'s' * (total != 1)}, {study.repeats} of each cell, on "
        f"{', '.join(study.devices)}. To be made now: {jobs.count('train')}.",
        *study.notes,
        sep="\n",
        flush=True,
    )


def finish(study: Study, workflow: Any, failed: bool) -> None:
    """Print the comparison. After a failure, first write a report of what there is."""
    if not any(job.rule.name == "report" for job in workflow.dag.jobs):
        return
    try:
        if failed:
            # Only now, since pandas and seaborn would double the time of a dry run.
            from devicebench.aggregate.write import aggregate
            from devicebench.report.write import report

            aggregate(study)
            report(study.layout.report)
        print(f"\n{conclusion(study.layout.report)}", flush=True)
    except (UserError, OSError) as error:
        print(error_text(explain(error)), file=sys.stderr)
    if failed:
        print("Not everything succeeded. The same command retries only what failed.\n", flush=True)
    elif workflow.configfiles in ([], [QUICK_STUDY]):
        print(f"For the full study: {_full_study_command(study)}\n", flush=True)


def _full_study_command(study: Study) -> str:
    path = PIPELINE / "config" / "tutorials.yaml"
    program = "snakemake" if Path.cwd() == CHECKOUT else "devicebench run"
    shown = path.relative_to(Path.cwd()) if Path.cwd() == CHECKOUT else path
    flags = "--cores 4 --use-singularity" if study.image else "--cores 4"
    if Path.cwd() == CHECKOUT and os.environ.get("MAKELEVEL") and not study.image:
        return f"make run STUDY={shown}  (in the environment: {program} {flags} --configfile {shown})"
    return f"{program} {flags} --configfile {shlex.quote(str(shown))}"
