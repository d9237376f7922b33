import os

import pytest
import torch

from devicebench.config.settings import Device
from devicebench.devices import hardware
from devicebench.devices.runtime import open_device
from devicebench.errors import UserError
from devicebench.measure import probe
from devicebench.measure.probe import compare_with_float64
from devicebench.pipeline.cluster import request
from devicebench.pipeline.container import set_environment
from devicebench.study.devices import Host
from support import tiny, write_folders


def host(*models, **others):
    return Host(cores=2, gpus=hardware.Gpus(list(models), "580"), **others)


def test_auto_without_a_gpu_says_why(project, monkeypatch):
    monkeypatch.setattr(hardware, "physical_cores", lambda: 8)
    study = project.write(devices="auto").study(host())
    assert {name: device.settings.threads for name, device in study.devices.items()} == {"cpu": 2, "cpu-1thread": 1}
    assert study.notes == ["No GPU was used: no NVIDIA card was found."]
    assert "without CUDA" in project.study(host("A100", torch_has_cuda=False)).notes[0]


def test_auto_takes_one_gpu_of_each_model_and_all_together(project):
    study = project.write(devices="auto").study(host("A100", "A100", "T4"))
    found = {name: (device.settings.index, device.settings.count) for name, device in study.devices.items()}
    assert found == {"cpu": (None, 1), "cuda": (0, 1), "cuda-2": (2, 1), "cuda-x3": (None, 3)}
    assert list(study.cell("tiny/cpu/tuned").evaluations) == ["cpu", "cuda", "cuda-2"]
    assert list(study.cell("tiny/cuda/tuned").evaluations) == ["cuda"]


def test_a_limit_for_cpus_leaves_gpus_alone(project):
    study = project.write(devices="auto", cpu_time_limit="1m", time_limit="1h").study(host("T4"))
    assert [device.settings.time_limit for device in study.devices.values()] == [60, 3600]


def test_auto_on_a_cluster_is_an_error(project):
    with pytest.raises(UserError, match="Name the devices"):
        project.write(devices="auto").study(host(on_cluster=True))


def test_data_parallel_runs_in_baseline_only(project):
    devices = [{"name": "dp", "count": 2, "parallel": "dp"}]
    assert [cell.name for cell in project.write(devices=devices).study(host()).cells] == ["tiny/dp/baseline"]
    with pytest.raises(UserError, match="baseline only"):
        project.write(devices=devices, modes=["tuned"]).study(host())


def test_an_experiment_names_its_devices_as_the_study_does(project):
    study = project.write(tiny(devices="cuda:1", modes="mixed"), devices=["cpu", "cuda:1"]).study(host())
    assert [cell.name for cell in study.cells] == ["tiny/cuda-1/mixed"]
    with pytest.raises(UserError, match="Did you mean 'cpu'"):
        project.write(tiny(devices="cpuu")).study(host())


def test_an_absent_gpu_is_an_error():
    with pytest.raises(UserError, match="needs cuda:99"):
        open_device(Device.model_validate("cuda:99"))


@pytest.mark.parametrize(
    ("mask", "models"), [("1,0", ["T4", "A100"]), ("GPU-bb", ["T4"]), ("", []), ("-1", []), ("0,7,1", ["A100"])]
)
def test_the_mask_of_visible_gpus(mask, models):
    assert hardware._masked({"GPU-aa11": "A100", "GPU-bb22": "T4"}, mask) == models


def test_usable_cores_respect_quota_and_allocation(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/jobs/one\n")
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "cpu.max").write_text("350000 100000\n")
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "allowed_cpus", lambda: list(range(64)))
    assert hardware.usable_cores() == 3
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    assert hardware.usable_cores() == 2


def test_a_site_that_rejects_requests_for_memory_gets_none(project):
    study = project.write(cluster={"memory": "none"}).study(Host.here(4, True, False))
    assert [request(study, device)["mem_mb"] for device in (None, study.devices["cpu"].settings)] == [0, 0]


def test_a_device_becomes_a_request(project):
    own = {"gpu_model": "a100", "memory": "32G", "nodelist": "n[1-2]", "exclusive": True, "partition": "gpu"}
    device = {"name": "big", "count": 2, "threads": 3, "cluster": own}
    study = project.write(devices=[device], cluster={"partition": "short", "runtime": "2h"}).study(
        host(on_cluster=True)
    )
    asked = request(study, study.devices["big"].settings)
    keys = ["gpu", "gpu_model", "cpus_per_task", "mem_mb", "runtime", "slurm_partition", "nodelist", "exclusive"]
    assert [asked[key] for key in keys] == [2, "a100", 6, 32768, 120, "gpu", "n[1-2]", 1]
    assert request(study, None)["slurm_partition"] == "short" and "gpu" not in request(study, None)


def test_cores_requested_for_the_whole_study_are_used(project):
    study = project.write(devices="cpu", cluster={"cores": 16}).study(host(on_cluster=True))
    assert study.devices["cpu"].settings.threads == request(study, study.devices["cpu"].settings)["cpus_per_task"] == 16


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        ({"threads": 1}, True),
        ({"cluster": {"exclusive": True}}, True),
        ({"cluster": {"runtime": "1h"}}, False),
        ({"price_per_hour": 1}, False),
    ],
)
def test_what_counts_for_a_gpus_fingerprint(project, keys, counts):
    before, after = (
        project.write(devices=[{"name": "a100"} | each]).study(host(on_cluster=True)) for each in ({}, keys)
    )
    assert (before.cells[0].fingerprint != after.cells[0].fingerprint) == counts


def test_the_probe_refuses_a_device_that_multiplies_wrongly(monkeypatch):
    multiply = torch.Tensor.__matmul__
    monkeypatch.setattr(probe, "TUTORIAL_SIDES", (10, 1000, 2000))
    monkeypatch.setattr(
        torch.Tensor, "__matmul__", lambda a, b: multiply(a, b) * (1.001 if a.dtype == torch.float32 else 1)
    )
    with pytest.raises(UserError, match="multiplies wrongly"):
        probe.probe(Device())


def test_the_probes_check_sees_a_wrong_product():
    torch.manual_seed(0)
    left, right = torch.randn(1500, 30), torch.randn(30, 20)
    product = left @ right
    norm, true_norm, error = compare_with_float64(product, left, right)
    assert norm == pytest.approx(true_norm) and error < 1e-6
    product[1200] = 0
    true = left.double() @ right.double()
    norm, true_norm, error = compare_with_float64(product, left, right)
    assert norm == pytest.approx(float(product.double().norm()))
    assert true_norm == pytest.approx(float(true.norm()), rel=error / 10)
    assert error == pytest.approx(float((product - true).norm() / true.norm()), rel=0.3)


def test_a_container_is_shown_where_a_datasets_links_lead(project, tmp_path, monkeypatch):
    write_folders(tmp_path / "store")
    (project.folder / "photos").mkdir()
    for folder in (tmp_path / "store").iterdir():
        (project.folder / "photos" / folder.name).symlink_to(folder)
    study = project.write(tiny(dataset="photos"), datasets={"photos": "photos"}).study(host(in_container=True))
    monkeypatch.setattr(os, "environ", {})
    set_environment(study)
    assert str(tmp_path / "store" / "owl") in os.environ["APPTAINER_BIND"].split(",")
