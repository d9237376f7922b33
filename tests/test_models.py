import argparse
import zipfile

import numpy as np
import pytest
import torch

from devicebench.check.gpu import stray_tensor
from devicebench.errors import UserError
from devicebench.models.reference import MODELS
from devicebench.models.weights import load_weights, plain_weights
from devicebench.records import ModelCheck
from support import TUTORIAL_MODEL, tiny


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [("lenet5", (1, 28, 28), 61_706), ("tudui", (3, 32, 32), 145_578), ("cifar-cnn", (3, 32, 32), 62_006)],
)
def test_parameter_counts(name, shape, parameters):
    assert sum(parameter.numel() for parameter in MODELS[name](shape, 10).parameters()) == parameters


@pytest.mark.parametrize("name", MODELS)
def test_built_in_models_adapt_to_the_data_and_move_whole(name):
    model = MODELS[name]((3, 40, 24), 7)
    assert model(torch.rand(2, 3, 40, 24)).shape == (2, 7)
    assert stray_tensor(model, lambda model, x: model(x).sum(), torch.rand(2, 3, 40, 24), None) is None


def check(project, source=None, **experiment):
    if source:
        (project.folder / "net.py").write_text(source)
    study = project.write(tiny(**{"model": "net.py:Net"} | experiment), modes=["baseline"]).ready()
    return ModelCheck.read(study.check("tiny"))


def test_a_tutorials_class_with_sibling_imports(project):
    (project.folder / "sizes_of_mine.py").write_text("WIDTH = 8")
    (project.folder / "layers.py").write_text("from torch.nn import Dropout")
    found = check(project, "from sizes_of_mine import WIDTH\nfrom .layers import Dropout\n" + TUTORIAL_MODEL)
    assert found.has_dropout and found.has_batch_norm and not found.warnings
    assert found.forward_flops_per_item == 2 * (14 * 14 * 6 * 27 + 5 * 5 * 8 * 54 + 200 * 3)


def test_a_function_gets_its_model_args_and_the_class_count(project):
    source = """from torch import nn
def make(width, num_classes=10):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(width), nn.Linear(width, num_classes))"""
    assert check(project, source, model="net.py:make", model_args={"width": 2}).parameters == 769 * 2 + 9


def test_torchvision_adapts_to_grey_images(project):
    assert check(project, model="torchvision:ResNet18", dataset="sample").parameters == 11_175_370


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Conv2d(3, 6", "Conv2d(1, 6", r"3 x 16 x 16.*net.py, line 12.*size and channels"),
        ("x.view(-1, 8 * 5 * 5)", "x.view(-1, 50).repeat(1, 4)", "not one row each"),
        ("* 5, 3)", "* 5, 10)", "10 outputs, but the data has 3 classes"),
        ("self.conv1(x)", "self.conv1(x.cuda())", r"names a GPU itself at net.py, line 12.*remove .cuda\(\)"),
        ("nn.Conv2d(3, 6, 3)", "nn.Conv2d(3, 6, 3).to('cuda:0')", "names a GPU itself at net.py, line 8"),
        ("nn.Conv2d(3, 6, 3)", "nn.Conv2d(3, 6, 3).cuda()", "names a GPU itself"),
        ("import torch.nn as nn", "import absent_package", "No module named 'absent_package'.*Install"),
        (", training=self.training", "", "training=self.training"),
        ("dim=1)", "dim=1).detach()", "no gradient"),
        ("class Net", "class Nett", "Did you mean 'Nett'"),
        ("(self):", "(self, depth):", "depth.*model_args"),
        ("(self):", "(self)", "line 6"),
        ("dim=1)\n", "dim=1)\nimport torch\nwhile 1: Net()(torch.rand(2, 3, 16, 16)).sum().backward()", "__main__"),
    ],
)
def test_mistakes_in_a_model_get_their_cause_and_fix(project, old, new, message):
    with pytest.raises(UserError, match=message):
        check(project, TUTORIAL_MODEL.replace(old, new))


def test_a_model_file_cannot_change_the_devices_settings(project):
    threads = torch.get_num_threads()
    script = f"import torch\ntorch.set_num_threads({threads + 1})\ntorch.set_grad_enabled(False)\n"
    check(project, script + "torch.set_float32_matmul_precision('high')" + TUTORIAL_MODEL)
    assert (torch.get_num_threads(), torch.get_float32_matmul_precision()) == (threads, "highest")


def test_imports_are_followed_or_warned_of(project):
    (project.folder / "lib").mkdir()
    for name in ("spelled_out", "computed"):
        (project.folder / "lib" / f"{name}.py").touch()
    imports = "import os, sys, csv\nsys.path.append(os.path.abspath('lib'))\nimport spelled_out\n__import__('computed')"
    assert check(project, imports + TUTORIAL_MODEL).unfollowed_imports == ["computed.py"]
    before = project.study().cells[0].fingerprint
    (project.folder / "lib" / "spelled_out.py").write_text("WIDTH = 2")
    assert project.study().cells[0].fingerprint != before


def test_a_crop_given_as_a_size_is_refused(project):
    with pytest.raises(UserError, match="padding, not the size"):
        check(project, model="lenet5", augment={"crop": 16})


def test_a_last_batch_of_one_is_caught_before_training(project):
    with pytest.raises(UserError, match="another batch_size"):
        check(project, model="torchvision:resnet18", batch_size=50)


def test_softmax_and_a_tensor_left_behind_are_warned_of(project):
    source = "import torch" + TUTORIAL_MODEL.replace("log_softmax", "softmax")
    softmax, stray = check(project, source.replace("self.conv1(x)", "self.conv1(x - torch.ones(3, 1, 1))")).warnings
    assert "softmax" in softmax and "line 12" in stray and "register_buffer" in stray


def lenet(classes=10):
    return MODELS["lenet5"]((1, 28, 28), classes)


@pytest.mark.parametrize(
    "pack",
    [
        lambda state: state,
        lambda state: {"net_state_dict": state, "best": torch.tensor(0.9)},
        lambda state: {"epoch": 3, "model_state_dict": state, "best": np.float64(0.9), "args": argparse.Namespace(a=1)},
        lambda state: {"state_dict": {f"module.{key}": value for key, value in state.items()}},
        lambda state: {"net": {f"_orig_mod.module.{key}": value for key, value in state.items()}},
    ],
)
def test_checkpoints_as_people_save_them(tmp_path, pack):
    saved, loaded = lenet(), lenet()
    torch.save(pack(saved.state_dict()), tmp_path / "w.pth")
    load_weights(loaded, tmp_path / "w.pth")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_saved_on_a_gpu(tmp_path, monkeypatch):
    saved, loaded = lenet(), lenet()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save(saved.state_dict(), tmp_path / "w.pth")
    assert b"cuda:3" in zipfile.ZipFile(tmp_path / "w.pth").read("w/data.pkl")
    load_weights(loaded, tmp_path / "w.pth")
    assert torch.equal(loaded[0].weight, saved[0].weight)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lenet(), r"(?s)pickled model.*weights_only=False.*saved.state_dict\(\)"),
        (lenet(3).state_dict(), r"11.weight: \(3, 84\) in the file, \(10, 84\) in the model"),
        ({"other": torch.zeros(1)}, r"(?s)missing from the file: 0.weight.*not in the model: other"),
        ({"epoch": 1}, "no state_dict"),
    ],
)
def test_checkpoints_that_cannot_be_used(tmp_path, content, message):
    torch.save(content, tmp_path / "w.pth")
    with pytest.raises(UserError, match=message):
        load_weights(lenet(), tmp_path / "w.pth")


def test_our_checkpoints_are_contiguous():
    weights = plain_weights(lenet().to(memory_format=torch.channels_last))
    assert all(tensor.is_contiguous() for tensor in weights.values())
