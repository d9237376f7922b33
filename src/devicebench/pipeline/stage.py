"""The frame that every script in scripts/ shares: its arguments, and how it fails."""

import argparse
import errno
import gc
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from devicebench.devices import failures
from devicebench.devices.kinds import KINDS
from devicebench.devices.processes import freeze_imports
from devicebench.errors import UserError, brief, error_text, is_out_of_memory, known_fix
from devicebench.redaction import hide_from_output
from devicebench.study.model import Study

ARGUMENTS = {
    "dataset": "a dataset's name",
    "experiment": "an experiment's name",
    "device": "a device's name",
    "cell": "EXPERIMENT/DEVICE/MODE",
    "repeat": "counts from 0",
    "round": "counts from 0",
    "request": "a file that says what to try",
    "srun": "the command that starts the training script on each node",
}

ARGUMENT_TYPES = {"repeat": int, "round": int}


@contextmanager
def stage(description: str | None, *arguments: str) -> Iterator[tuple[Study, argparse.Namespace]]:
    """Yield the study and the arguments. Scripts import inside this block, so that a broken install is explained."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("study", type=Path, help="a stored copy of the study, from the results' frozen/ folder")
    for name in arguments:
        parser.add_argument(name, help=ARGUMENTS[name], type=ARGUMENT_TYPES.get(name, str))
    parsed = parser.parse_args()
    # Importing torch makes a million long-lived objects. Scanning them again and again, and once
    # more at exit, would be a quarter of a short job.
    gc.set_threshold(100_000)
    try:
        study = Study.read(parsed.study)
        hide_from_output(study.config)
        if _stays_on_the_cpu(study, parsed):
            # Wherever torch sees a card, even an Adam step on the CPU starts CUDA, which takes time and memory.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        yield study, parsed
    except KeyboardInterrupt:
        print(error_text("interrupted. Run the same command to go on."), file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if failures.is_rank():
            failures.report(error, explain)
        else:
            print(error_text(explain(error)), file=sys.stderr, flush=True)
        sys.exit(1)
    finally:
        freeze_imports()


def _stays_on_the_cpu(study: Study, parsed: argparse.Namespace) -> bool:
    """Return whether a job needs no GPU. One that names neither a device nor an experiment may start others that do."""
    if "device" in parsed:
        device = parsed.device
    elif "cell" in parsed:
        device = study.cell(parsed.cell).device
    else:
        return "experiment" in parsed
    return not KINDS[study.devices[device].settings.kind].is_accelerator


def explain(error: Exception) -> str:
    """Return the cause and, where we know one, the fix. An error that we did not foresee keeps its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"no room to write {error.filename or 'a file'}: {error.strerror}. Free some space and run again."
    if isinstance(error, PermissionError) or (isinstance(error, OSError) and error.errno == errno.EROFS):
        return f"no permission for {error.filename}. Change its permissions, or choose another folder."
    if is_out_of_memory(error):
        return f"out of memory ({brief(error)}). Set micro_batches, or lower batch_size."
    advice = known_fix(error)
    if advice:
        return f"{brief(error)}. {advice}"
    traceback.print_exception(error)
    return brief(error)
