"""A study's image, built or pulled into the cache."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from devicebench.apptainer import is_confined_root, program
from devicebench.config.settings import Container
from devicebench.errors import UserError
from devicebench.files import cache_entry
from devicebench.image.network import network_variables
from devicebench.image.packages import add_packages
from devicebench.records import Manifest
from devicebench.study.model import Study

BASES = {"docker": "debian:bookworm-slim", "debootstrap": "bookworm"}


def obtain_image(study: Study) -> None:
    """Build or pull the image into the cache, unless the study names a file."""
    assert study.image
    settings = study.image.settings
    if not study.image.path.exists():
        with cache_entry(study.image.path.parent) as draft:
            if draft:
                definitions = study.layout.code(study.code).absolute() / "containers"
                # debootstrap cannot work in a folder with a space in its path.
                parent = "/var/tmp" if " " in str(draft) else draft
                with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as scratch:
                    _build(settings, definitions, draft, Path(scratch), study.cache)
    if settings.packages:
        add_packages(study)
    Manifest(entry=str(study.image.path)).write(study.layout.image(study.image.key))


def _build(settings: Container, definitions: Path, draft: Path, scratch: Path, cache: Path) -> None:
    # The jobs' settings are not for the build, which unpacks more than most /tmp can hold.
    ours = {f"{prefix}_{name}" for prefix in ("APPTAINER", "SINGULARITY") for name in ("BIND", "NV", "USERNS")}
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    environment.setdefault("APPTAINER_TMPDIR", str(scratch))
    environment.setdefault("APPTAINER_CACHEDIR", str(cache / "apptainer"))
    if settings.image:
        command = [program(), "pull", str(draft / "image.sif"), settings.image]
        advice = f"Check the address {settings.image}, or give container.image the path of a .sif file."
    else:
        print("Building the image. That takes some minutes and 12 GB of disk, once.", flush=True)
        command = [
            program(),
            "build",
            *_build_options(settings, scratch),
            str(draft / "image.sif"),
            "devicebench.def",
        ]
        advice = (
            "Without a registry, set container: {bootstrap: debootstrap}. Where builds are forbidden, "
            "build elsewhere and set container: {image: PATH}."
        )
    if subprocess.run(command, cwd=definitions, env=environment, check=False).returncode:
        raise UserError(f"Apptainer could not make the image; its messages are above. {advice}")


def _build_options(settings: Container, scratch: Path) -> list[str]:
    _, minor, patch = settings.torch.split(".")
    arguments = {
        "BOOTSTRAP": settings.bootstrap,
        "BASE": BASES[settings.bootstrap],
        "TORCH": settings.torch,
        "TORCHVISION": f"0.{int(minor) + 15}.{patch}",
        "TORCH_BUILD": settings.torch_build,
    }
    if settings.bootstrap == "debootstrap":
        arguments["MIRROR"] = settings.mirror or _debian_mirror()
    options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    options += [f"--bind={_host_network_settings(scratch)}:/mnt"]
    if os.environ.get("DEVICEBENCH_FAST_IMAGE"):
        options.append("--mksquashfs-args=-comp zstd -Xcompression-level 1")
    return options + ["--fakeroot"] * is_confined_root()


def _debian_mirror() -> str:
    query = "apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' 2>/dev/null"
    found = [line for line in subprocess.getoutput(query).split() if line.startswith("http")]
    if not found:
        raise UserError("container.mirror: debootstrap needs a Debian mirror, and this host has none. Name one.")
    return found[0]


def _host_network_settings(scratch: Path) -> Path:
    """A folder that is bound during the build, so that none of it stays in the image."""
    folder = scratch / "host"
    folder.mkdir()
    variables = network_variables(folder, seen_at=Path("/mnt"))
    (folder / "env").write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()))
    return folder
