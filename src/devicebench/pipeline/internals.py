"""Our uses of Snakemake beyond what it promises a Snakefile. What has changed there is an error here."""

import argparse
import inspect
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from devicebench.errors import UserError
from devicebench.study.code import PIPELINE

logger = logging.getLogger("snakemake.logging")
RULES = PIPELINE / "workflow" / "rules"
USUAL_CORES = 4
STREAM_HANDLER = "DefaultStreamHandler"
USUAL_QUIETNESS = {"REASON", "HOST"}
"""The quietness of our default profile."""
ECHOES_OF_A_FAILED_JOB = (
    "CalledProcessError",
    "Exiting because a job execution failed",
    "At least one job did not complete successfully",
)
INTERRUPTED = "Terminating processes on user request"
OPENING_LINES = ("Using workflow specific profile", "Assuming unrestricted shared filesystem")
"""The starts of what Snakemake prints before it reads a Snakefile, which tells our users nothing."""


@dataclass(frozen=True)
class Job:
    id: int
    stage: str
    """The name of our rule, whatever a larger workflow has renamed it to."""
    message: str
    wildcards: dict[str, str]
    threads: int
    outputs: list[Path]
    log: Path


def _changed(what: str) -> UserError:
    return UserError(
        f"Snakemake {metadata.version('snakemake')} has no {what}, which devicebench relies on. "
        "Install the release that it was tested with: pip install 'snakemake==9.27.*'"
    )


def run_snakemake(words: list[str]) -> NoReturn:
    """Run Snakemake's command line in this process, without its opening lines."""
    from snakemake import cli

    def print_the_rest(text: object = "", *more: object, **options: Any) -> None:
        if not str(text).startswith(OPENING_LINES):
            print(text, *more, **options)

    cli.print = print_the_rest
    logger.addFilter(lambda record: not str(record.msg).startswith(OPENING_LINES))
    sys.argv = ["snakemake", *words]
    sys.exit(cli.main())


def arguments() -> argparse.Namespace:
    """Return Snakemake's parsed command line and profiles. It tells a Snakefile its executor no other way."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "args_to_api":
        frame = frame.f_back
    found = frame and frame.f_locals.get("args")
    if not isinstance(found, argparse.Namespace) or not {"executor", "jobs", "apptainer_args"} <= vars(found).keys():
        raise _changed("command line in a calling function args_to_api")
    return found


def submits_to_slurm() -> bool:
    """Return True also in a dry run with the Slurm profile, but not in the jobs themselves."""
    return bool(arguments().executor == "slurm")


def in_container(image: str, command: str) -> str:
    """Return the shell command by which Snakemake itself would run `command` in an image, --apptainer-args included."""
    from snakemake.deployment import singularity

    if not hasattr(singularity, "shellcmd"):
        raise _changed("deployment.singularity.shellcmd")
    singularity.Singularity().check()
    return str(singularity.shellcmd(image, command, args=arguments().apptainer_args or "", shell_executable="bash"))


def generic_executor_settings(workflow: Any) -> Any:
    """Return the settings that the cluster-generic executor reads for each job, or None under another executor."""
    if arguments().executor != "cluster-generic":
        return None
    settings = getattr(workflow, "executor_settings", None)
    if not hasattr(settings, "submit_cmd") or not hasattr(settings, "status_cmd"):
        raise _changed("executor_settings with submit_cmd and status_cmd")
    return settings


def is_module(workflow: Any) -> bool:
    return not workflow.modifier.is_main_snakefile()


def has_path_prefix(workflow: Any) -> bool:
    return bool(workflow.modifier.path_modifier.modify("results/") != "results/")


def uses_containers(workflow: Any) -> bool:
    return any(method.name == "APPTAINER" for method in workflow.deployment_settings.deployment_method)


def cores(workflow: Any) -> int:
    """Return --cores. A larger workflow, which does not read our default profile, may be planned without it."""
    return int(workflow.resource_settings.cores or USUAL_CORES)


def add_handlers(
    workflow: Any, start: Callable[[], None], finish: Callable[[bool], None], idle: Callable[[], None]
) -> None:
    """Call these before the workflow's own onstart, onsuccess and onerror. Snakemake ignores those of a module.

    With no job to run it calls none of them, and `idle` is called instead.
    """
    ours = {"_onstart": start, "_onsuccess": lambda: finish(False), "_onerror": lambda: finish(True)}
    if not all(hasattr(workflow, name) for name in ours):
        raise _changed("workflow._onstart, _onsuccess and _onerror")
    execute = workflow.execute

    def both(first: Callable[[], None], second: Callable[[Any], None]) -> Callable[[Any], None]:
        def handler(log: Any) -> None:
            first()
            second(log)

        return handler

    # The larger workflow may define its handlers after our rules, so they are joined only once all is read.
    def execute_with_handlers(*arguments: Any, **options: Any) -> Any:
        for name, handler in ours.items():
            setattr(workflow, name, both(handler, getattr(workflow, name)))
        result = execute(*arguments, **options)
        if not len(workflow.dag) and not list(workflow.dag.finished_jobs):
            idle()
        return result

    workflow.execute = execute_with_handlers


def decide_reruns(workflow: Any, results: Path, forced: list[Path]) -> None:
    """Have Snakemake make `forced` again if it is asked for, and rerun none of our jobs for its own reasons.

    Fingerprints say what is out of date. Our default profile says so too, but a larger workflow does not read it.
    """
    if not hasattr(workflow, "_prepare_dag"):
        raise _changed("workflow._prepare_dag")
    prepare_dag = workflow._prepare_dag

    def only_for_others(has_changed: Callable[..., Any]) -> Callable[..., Any]:
        def check(job: Any, file: Any = None) -> bool:
            if _stage_of(job, results):
                return False
            return bool(has_changed(job, file))

        return check

    def prepare_our_dag(*arguments: Any, **options: Any) -> None:
        prepare_dag(*arguments, **options)
        workflow.dag.forcefiles.update(map(str, forced))
        for trigger in ("_input_changed", "_code_changed", "_software_stack_changed"):
            setattr(workflow.persistence, trigger, only_for_others(getattr(workflow.persistence, trigger)))

    workflow._prepare_dag = prepare_our_dag


def _stage_of(job: Any, results: Path) -> str | None:
    """Return the stage of a job of the study with these results, by the file of its rule. Any other job gives None."""
    rule_file = Path(job.rule.snakefile)
    if rule_file.parent.resolve() != RULES or not job.log or not Path(job.log[0]).is_relative_to(results):
        return None
    return rule_file.stem


def stages_in_the_graph(workflow: Any, results: Path) -> set[str | None]:
    return {_stage_of(job, results) for job in workflow.dag.jobs}


def jobs_to_run(workflow: Any, results: Path) -> list[Job]:
    jobs = []
    for job in workflow.dag.needrun_jobs():
        stage = _stage_of(job, results)
        if stage:
            outputs = list(map(Path, job.output))
            wildcards = dict(job.wildcards_dict)
            jobs.append(Job(job.jobid, stage, job.message, wildcards, job.threads, outputs, Path(job.log[0])))
    return jobs


def replaceable_stream(workflow: Any) -> logging.Handler | None:
    """Return the handler that prints Snakemake's log, unless the user has asked for that log in some form."""
    asked = workflow.output_settings
    if asked.dryrun or asked.verbose or asked.printshellcmds or asked.debug_dag or arguments().executor == "touch":
        return None
    if {quietness.name for quietness in asked.quiet or []} - USUAL_QUIETNESS:
        return None
    if any(plugin.writes_to_stream for plugin in workflow.logger_manager.plugin_handlers):
        return None
    for handler in logger.handlers:
        if handler.name == STREAM_HANDLER:
            return handler
    raise _changed(f"log handler {STREAM_HANDLER}")


def keep_jobs_output_in_their_logs() -> None:
    """Discard what the `tee` at the end of each command prints.

    Jobs on a cluster read the Snakefile anew, and are not affected.
    """
    from snakemake.shell import shell

    shell.suffix("> /dev/null")


def stop_polling(workflow: Any) -> None:
    """Lift the limit on jobs per second, which is there to spare a cluster's scheduler.

    With it, each finished job leaves a timer that plans again every second, beside the timed jobs.
    """
    if not hasattr(workflow.scheduler, "job_rate_limiter"):
        raise _changed("scheduler.job_rate_limiter")
    workflow.scheduler.job_rate_limiter = None
