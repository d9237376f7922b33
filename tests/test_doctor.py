"""Each broken link between a card and torch, on a pretend machine."""

import re

import pynvml
import pytest
import torch

from devicebench import doctor
from devicebench.cli import main
from devicebench.config.settings import Device
from devicebench.devices import diagnosis, hardware
from devicebench.devices.runtime import open_device
from devicebench.errors import UserError

CARD = {"sys/bus/pci/devices/0/modalias": "pci:v000010DEd000020B0sv000010DEsd0000134Fbc03sc02i00"}
OTHER_CARD = {"sys/bus/pci/devices/0/modalias": "pci:v00008086d00003E92sv00001028sd0000085Abc03sc00i00"}
MODULE = {"proc/driver/nvidia/version": "NVRM"}
NO_LIBRARY, MISMATCH = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH


def raising(error):
    def call(*_):
        raise error

    return call


@pytest.fixture
def examine(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(diagnosis, "ROOT", tmp_path)
    monkeypatch.setattr(diagnosis.platform, "release", lambda: "6.1.0")
    monkeypatch.setattr(doctor, "_try", lambda device, description: (True, f"{device}: {description}"))
    for name in ("CUDA_VISIBLE_DEVICES", "APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"):
        monkeypatch.delenv(name, raising=False)
    return lambda: (main(["doctor"]), capsys.readouterr().out)


@pytest.mark.parametrize(
    ("files", "error", "container", "code", "words"),
    [
        (OTHER_CARD, NO_LIBRARY, False, 0, "no NVIDIA card"),
        (CARD, NO_LIBRARY, False, 1, "no working driver.*Install NVIDIA's driver"),
        (CARD, NO_LIBRARY, True, 1, "no working driver"),
        (CARD | MODULE, NO_LIBRARY, True, 1, "container.*--nv"),
        (CARD | MODULE, MISMATCH, False, 1, "Reboot"),
    ],
)
def test_a_driver_that_does_not_answer(examine, tmp_path, monkeypatch, files, error, container, code, words):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    if container:
        monkeypatch.setenv("APPTAINER_CONTAINER", "image.sif")
    monkeypatch.setattr(pynvml, "nvmlInit", raising(pynvml.NVMLError(error)))
    found, output = examine()
    assert found == code and re.search(words, output) and "cannot train on a GPU" in output


def test_a_card_that_works_and_one_that_is_hidden(examine, monkeypatch):
    answers = {"Init": None, "SystemGetDriverVersion": "580.1", "DeviceGetCount": 1, "DeviceGetHandleByIndex": 0}
    for name, answer in (answers | {"DeviceGetUUID": "GPU-aa", "DeviceGetName": "A100"}).items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    code, output = examine()
    assert code == 0 and "cuda:0: A100, driver 580.1" in output and "can train on a GPU" in output
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code, output = examine()
    assert code == 1 and re.search("CUDA_VISIBLE_DEVICES.*Unset", output)


@pytest.mark.parametrize(
    ("cuda", "driver", "capability", "words"),
    [
        (None, "580.1", (8, 0), "without CUDA.*TORCH=cu126"),
        ("13.0", "550.54.15", (8, 0), "too old.*to 580 or newer.*TORCH=cu126"),
        ("13.0", "470.82", (8, 0), r"too old.*to 580 or newer\.$"),
        ("13.0", "580.1", (7, 0), "no kernels.*sm_70.*TORCH=cu126"),
        ("12.6", "580.1", (12, 0), "no kernels.*sm_120.*TORCH=cu130"),
        ("12.6", "530.30", (8, 9), "something else"),
    ],
)
def test_a_torch_that_does_not_suit_the_card(monkeypatch, cuda, driver, capability, words):
    monkeypatch.setattr(hardware, "visible_gpus", lambda: hardware.Gpus(["a card"], driver))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1 if cuda else 0)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_86", "sm_90a"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "set_device", raising(RuntimeError("something else")))
    with pytest.raises(UserError, match=words):
        open_device(Device.model_validate("cuda"))


def test_this_machines_cpu_and_a_cache_that_cannot_be_used(project, capsys, monkeypatch):
    monkeypatch.setenv("DEVICEBENCH_CACHE", "noise.npz/cache")
    assert main(["doctor"]) == 1
    assert re.search(r"ok +cpu: .*torch 2(.|\n)*FAIL +cache", capsys.readouterr().out)
