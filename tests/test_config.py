import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from devicebench.config.experiment import Experiment
from devicebench.config.load import load_settings, read_yaml
from devicebench.config.schema import schema
from devicebench.config.settings import Dataset, Device, Settings
from devicebench.errors import UserError
from support import ROOT

ONE = "experiments: [{model: lenet5, dataset: sample}]\n"


def load(tmp_path, text, **overrides):
    path = tmp_path / "study.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings([path], overrides)


def test_a_file_as_people_type_it(tmp_path):
    text = """\ufeffdevices: GPU
modes: Tuned
time_limit: 1m30s
datasets:
  CIFAR-10: {mirrors: "http://127.0.0.1/data"}
  mnist:
experiments:
  model: LeNet-5
  dataset: Cifar_10
  optimizer: {name: Adam, lr: 1e-3}
  schedule: OneCycle
  model_args: {bn: no, head: None, norm: none}
  normalize: {mean: 0.5, std: 0.5}
  augment: [crop, flip]
  target_accuracy: 98%
""".replace("\n", "\r\n")
    found = load(tmp_path, text, repeats="1")
    (experiment,) = found.experiments
    assert [(device.name, device.kind) for device in found.devices] == [("cuda", "cuda")]
    assert (found.modes, found.time_limit, found.repeats) == (["tuned"], 90, 1)
    assert found.datasets["cifar10"].mirrors == ["http://127.0.0.1/data/"]
    assert (experiment.model, found.dataset_name(experiment.dataset)) == ("lenet5", "cifar10")
    assert (experiment.optimizer.name, experiment.optimizer.options) == ("adam", {"lr": 0.001})
    assert experiment.model_args == {"bn": False, "head": None, "norm": "none"}
    assert (experiment.schedule.name, experiment.target_accuracy) == ("one-cycle", 0.98)
    assert (experiment.augment.crop, experiment.augment.flip, experiment.normalize.mean) == (4, True, [0.5])


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("cuda:1", ("cuda-1", "cuda", 1, None)),
        ({"name": "cuda:1"}, ("cuda-1", "cuda", 1, None)),
        ({"name": "gpu-2", "count": 2}, ("gpu-2", "cuda", None, "ddp")),
        ({"name": "second", "kind": "cuda:1"}, ("second", "cuda", 1, None)),
        ({"name": "A100x4"}, ("A100x4", "cuda", None, None)),
        ({"name": "a100-node-cpu"}, ("a100-node-cpu", "cpu", None, None)),
        ({"threads": 1}, ("cpu-1thread", "cpu", None, None)),
        ({"name": 4090, "kind": "GPU"}, ("4090", "cuda", None, None)),
    ],
)
def test_device_shorthands(typed, expected):
    device = Device.model_validate(typed)
    assert (device.name, device.kind, device.index, device.parallel) == expected
    assert Device.model_validate(device.model_dump()) == device


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ONE + "repeets: 2", "unknown key 'repeets'. Did you mean 'repeats'"),
        ("experiments: [{model: lenet5, dataset: mnist, epoch: 1}]", r"experiments\[0\].*'epoch'.*'epochs'"),
        ("experiments: [{model: lenet5, dataset: mnist, lr: 1}]", "optimizer: {lr"),
        ("experiments: [{model: lenet, dataset: mnist}]", r"experiments\[0\].model.*Did you mean 'lenet5'"),
        ("experiments: [{model: net.py, dataset: mnist}]", "net.py:Net"),
        ("experiments: [{model: lenet5, dataset: minst}]", r"experiments\[0\].dataset.*Did you mean 'mnist'"),
        ("experiments: [{model: lenet5}]", r"dataset: this is required"),
        ("experiments: [{model: lenet5, dataset: mnist, epochs: -1}]", "epochs: this should be greater"),
        ("experiments: [{model: lenet5, dataset: mnist, epochs: true}]", "expected a number"),
        ("experiments: [{model: lenet5, dataset: mnist, optimizer: {momentum: 0.9}}]", "adam has no 'momentum'"),
        ("experiments: [{name: ../up, model: lenet5, dataset: mnist}]", "cannot name a folder.*'up'"),
        ("experiments: [{model: tudui, dataset: mnist}, {model: tudui, dataset: mnist}]", "two are named"),
        (ONE + "devices: [{name: a}, {name: A}]", "two are named 'a'"),
        (ONE + "devices: [cude]", "Did you mean 'cuda'"),
        (ONE + "devices: [auto, cpu]", "auto stands alone"),
        (ONE + "devices: [{kind: cpu, count: 2, parallel: dp}]", "dp needs kind: cuda"),
        (ONE + "modes: [tunned]", "Did you mean 'tuned'"),
        (ONE + "time_limit: '1:30'", "not a duration"),
        (ONE + "cluster: {runtime: 60}", "needs a unit"),
        (ONE + "cluster: {partition: 'a; rm x'}", "no scheduler accepts"),
        (ONE + "datasets: {flowers: {size: 64}}", "give it a path"),
        (ONE + "repeats: 1\nrepeats: 2", 'line 3: found duplicate key "repeats"'),
        (ONE + "modes: [baseline", "line 2"),
        ("", "holds no keys"),
        (ONE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_mistakes_name_the_key_and_the_fix(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


def keys_of(model):
    return st.sampled_from(list(model.model_fields))


SCALARS = st.none() | st.booleans() | st.integers(-2, 300) | st.floats() | st.text(max_size=8)
WORDS = st.sampled_from(["cpu", "GPU", "auto", "sgd", "1e-3", "5m", "98%", "mnist", "a.py:B", "ddp", "crop", "16G"])
KEYS = keys_of(Device) | keys_of(Dataset) | st.sampled_from(["lr", "mean", "crop", "memory", "runtime", "mnist"])
VALUES = st.recursive(SCALARS | WORDS, lambda v: st.lists(v, max_size=2) | st.dictionaries(KEYS, v, max_size=2))


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.dictionaries(keys_of(Settings), VALUES, max_size=1), st.dictionaries(keys_of(Experiment), VALUES, max_size=1))
def test_any_study_is_refused_or_survives_freezing(top, experiment):
    try:
        found = Settings.model_validate({"experiments": [{"model": "lenet5", "dataset": "mnist"} | experiment]} | top)
    except ValidationError:
        return
    assert Settings.model_validate_json(found.model_dump_json()) == found
    assert all("/" not in each.name and each.name[0] != "." for each in [*found.experiments, *(found.devices or [])])


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_studies_fit_the_schema_and_keep_their_results_apart(path):
    jsonschema.validate(read_yaml(path), schema())
    expected = "results" if path.stem in ("config", "starter") else f"results/{path.stem}"
    assert load_settings([path]).results == expected


def test_the_committed_schema_is_current():
    assert json.loads((ROOT / "workflow/schemas/study.schema.json").read_text()) == schema(), "run `make format`"
