"""Which link between a card and torch is broken, and how to mend it."""

import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

import pynvml

ROOT = Path("/")
LEAST_DRIVERS = {12: 525, 13: 580}
"""By CUDA's major version."""


class Obstacle(NamedTuple):
    cause: str
    """Completes a sentence, as in "No GPU was used: ..."."""
    fix: str
    is_fault: bool = True
    """Having no card is none."""


NO_CARD = Obstacle("no NVIDIA card was found", "Run on a machine or a cluster node that has one.", is_fault=False)
WITHOUT_CUDA = "the installed torch was built without CUDA"


def of_driver(error: pynvml.NVMLError) -> Obstacle:
    """Why NVIDIA's management library does not answer."""
    if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return Obstacle("the NVIDIA driver's libraries do not match the loaded kernel module", "Reboot the machine.")
    loaded = (ROOT / "proc/driver/nvidia").exists()
    if loaded and _in_container():
        fix = "Start it with --nv (Apptainer) or --gpus all (Docker)."
        return Obstacle("this container was not given the host's NVIDIA driver", fix)
    if loaded or _has_card():
        fix = "Install NVIDIA's driver and reboot. With Secure Boot, its kernel module must be signed."
        return Obstacle(f"there is an NVIDIA card, but no working driver ({error})", fix)
    if "microsoft" in platform.release().lower():  # WSL shows no cards, only what Windows passes through.
        return Obstacle("Windows gives WSL no NVIDIA driver", "If it has such a card, install one in Windows.", False)
    return NO_CARD


def of_mask(mask: str) -> Obstacle:
    return Obstacle(f"CUDA_VISIBLE_DEVICES='{mask}' hides every GPU", "Unset it or, in a cluster job, ask for a GPU.")


def of_build(cuda: str | None, driver: str | None) -> Obstacle | None:
    """`cuda` is the version that torch was built for."""
    if cuda is None:
        return Obstacle(WITHOUT_CUDA, _other_build("a CUDA build", "cu126"))
    needed, found = LEAST_DRIVERS.get(int(cuda.partition(".")[0]), 0), int(driver.partition(".")[0]) if driver else None
    if found is None or found >= needed:
        return None
    older = f" {_other_build('an older build instead', 'cu126')}" * (found >= LEAST_DRIVERS[12])
    cause = f"driver {driver} is too old for this torch, which was built for CUDA {cuda}"
    return Obstacle(cause, f"Update the driver to {needed} or newer.{older}")


def of_kernels(architectures: list[str], capability: tuple[int, int]) -> Obstacle | None:
    """A binary (sm_) runs on later cards of its generation, and PTX (compute_) on all later cards."""
    card = 10 * capability[0] + capability[1]
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))]
    if not built or any(each <= card and (kind == "compute" or each // 10 == card // 10) for kind, each in built):
        return None
    is_old = card < min(each for _, each in built)
    return Obstacle(
        f"this torch has no kernels for the card, which is sm_{card}, but only for {', '.join(architectures)}",
        _other_build("an older build", "cu126") if is_old else _other_build("a newer build", "cu130"),
    )


def _other_build(what: str, name: str) -> str:
    return f"For {what}, run `make install TORCH={name}`, or set container: {{torch_build: {name}}}."


def _in_container() -> bool:
    named = {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"} & os.environ.keys()
    return bool(named) or any((ROOT / name).exists() for name in (".dockerenv", "run/.containerenv"))


def _has_card() -> bool:
    """NVIDIA's vendor number on a display or 3D controller."""
    identities = (each.read_text() for each in ROOT.glob("sys/bus/pci/devices/*/modalias"))
    return any(re.match(r"pci:v000010DE.*bc03sc", text) for text in identities)
