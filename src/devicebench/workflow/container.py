"""Setting Apptainer up so that jobs in it see all that they need."""

import os
import shutil
from pathlib import Path

from devicebench.devices.hardware import read_optional
from devicebench.errors import UserError
from devicebench.study.code import import_roots
from devicebench.study.model import Study

CAP_SYS_RESOURCE = 24
SYSTEM_FOLDERS = {Path("/"), Path("/usr"), Path("/opt"), Path("/var")}


def program() -> str:
    if found := shutil.which("apptainer") or shutil.which("singularity"):
        return found
    raise UserError("container mode needs Apptainer, which is not on the PATH. Install it, or drop --use-singularity.")


def is_confined_root() -> bool:
    """Root without its usual capabilities, as inside another container, needs Apptainer's unprivileged modes."""
    for line in read_optional(Path("/proc/self/status")).splitlines():
        if line.startswith("CapEff:"):
            return os.geteuid() == 0 and not int(line.split()[1], 16) >> CAP_SYS_RESOURCE & 1
    return False


def image_link(study: Study) -> str:
    """The name that rules use. Snakemake refuses spaces in it, which the cache's path may have."""
    return f".snakemake/images/{study.image.key if study.image else 'none'}.sif"


def link_image(study: Study) -> None:
    assert study.image
    link = Path(image_link(study))
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(study.image.path)


def set_environment(study: Study) -> None:
    """Through variables, since --apptainer-args on the command line would replace a profile's."""
    folders = [study.cache, study.results.absolute()]
    folders += [dataset.source for dataset in study.datasets.values() if not dataset.downloads]
    for experiment in (spec.settings for spec in study.experiments.values()):
        folders += import_roots(Path(experiment.model_file)) if experiment.model_file else []
        folders += [Path(experiment.weights)] if experiment.weights else []
    for made in folders[:2]:
        made.mkdir(parents=True, exist_ok=True)
    folders += [target for dataset in study.datasets.values() for target in dataset.link_targets]
    binds = [os.environ["APPTAINER_BIND"]] if os.environ.get("APPTAINER_BIND") else []
    for folder in sorted(set(folders)):
        # The working directory is bound already, and the image's own top folders must stay its own.
        if not folder.is_relative_to(Path.cwd()) and folder not in SYSTEM_FOLDERS:
            if set(",:") & set(str(folder)):
                raise UserError(f"Apptainer cannot bind {folder}, because of the ',' or ':' in it. Rename it.")
            binds.append(str(folder))
    settings = {"BIND": ",".join(dict.fromkeys(",".join(binds).split(",")))} if binds else {}
    if any(device.settings.kind == "cuda" for device in study.devices.values()):
        settings["NV"] = "1"
    if is_confined_root():
        settings["USERNS"] = "1"
    prefix = "APPTAINER" if shutil.which("apptainer") else "SINGULARITY"
    os.environ.update({f"{prefix}_{name}": value for name, value in settings.items()})
