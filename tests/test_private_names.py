"""The private names of torch and Snakemake whose change would go unnoticed. Any other one raises where it is used."""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import snakemake
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from devicebench import errors
from devicebench.commands import explanations
from devicebench.commands.hook.devicebench_hook import sampler
from devicebench.commands.hook.devicebench_hook.places import outwards
from devicebench.devices import precision
from devicebench.devices.fork_servers import THREAD_VARIABLES
from devicebench.forecast import operators
from devicebench.pipeline import internals
from devicebench.study.devices import _installed_torch

NAMES_THAT_THE_DRIVER_ADDS = """
import torch
from devicebench.forecast.driver import stand_in_for_the_driver

modules = torch._C, torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.graphs, torch.accelerator
before = [set(vars(module)) for module in modules]
stand_in_for_the_driver()
print(*(f"{module.__name__}.{name}" for module, names in zip(modules, before) for name in set(vars(module)) - names))
"""
with_cuda = pytest.mark.skipif(not torch.version.cuda, reason="this torch is built without CUDA")


def phases_of_the_callers():
    return {sampler._phase_of(frame.f_code) for frame in outwards(sys._getframe(1))}


def test_compiling_is_counted_and_shows_in_the_stack():
    seen = set()

    def backend(graph, inputs):
        seen.update(phases_of_the_callers())
        return graph

    counts = importlib.import_module("torch._dynamo.utils").counters["stats"]
    before = counts["unique_graphs"]
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert counts["unique_graphs"] == before + 1 and "compiling" in seen


def test_a_modules_call_shows_in_the_stack():
    layer, seen = torch.nn.Identity(), set()
    layer.register_forward_pre_hook(lambda *_: seen.update(phases_of_the_callers()))
    layer(0)
    assert "forward" in seen


def test_no_grad_as_a_decorator_has_the_frame_that_the_hook_looks_past():
    assert torch.no_grad()(lambda: sys._getframe(1).f_code.co_name)() == "decorate_context"


@with_cuda
def test_a_build_tells_its_architectures_and_where_it_starts_cuda():
    assert "sm_" in torch._C._cuda_getArchFlags()
    assert torch.cuda._lazy_init.__name__ in explanations.CUDA_STARTERS


def test_the_build_is_read_without_importing_torch():
    assert _installed_torch()[1] == bool(torch.version.cuda or torch.version.hip)


@with_cuda
def test_the_pretended_driver_only_replaces_names_that_torch_has():
    added = subprocess.check_output([sys.executable, "-c", NAMES_THAT_THE_DRIVER_ADDS], text=True).split()
    assert added == ["torch.cuda._get_device_properties"]  # The real driver adds this one too, when it starts.
    assert "_get_device_properties" in torch.cuda.get_device_properties.__code__.co_names


def test_the_overridden_parts_of_torchs_modes_exist():
    assert hasattr(TorchDispatchMode, "_should_skip_dynamo")
    assert hasattr(TorchDispatchMode, "supports_higher_order_operators")
    assert "in_kernel_invocation" in vars(torch._subclasses.FakeTensorMode())


def test_the_operators_that_are_known_by_name_exist():
    assert all(hasattr(torch.ops.aten, name) for name in [*precision.MOVES, "_grouped_mm"])
    assert not operators.runs_a_kernel(torch.ops.aten._unsafe_view.default)
    assert not operators.runs_a_kernel(torch.ops.aten._local_scalar_dense.default)


def test_a_view_of_16_bits_widens_no_tolerance():
    stored = torch.ones(4, dtype=torch.bfloat16)
    with precision.CoarsestRounding() as rounding:
        stored.view(2, 2).float().sum()
    assert rounding.epsilon == torch.finfo(torch.float32).eps


@pytest.mark.parametrize("file", errors.DOWNLOADERS)
def test_the_downloaders_are_where_errors_are_looked_for(file):
    module = pytest.importorskip(file.removesuffix(".py").replace("/", "."))
    assert inspect.getfile(module).endswith(file)


def test_snakemake_still_has_the_words_and_variables_that_we_know():
    source = "".join(path.read_text() for path in Path(snakemake.__file__).parent.rglob("*.py"))
    words = [*internals.ECHOES_OF_A_FAILED_JOB, internals.INTERRUPTED, *THREAD_VARIABLES]
    assert [each for each in words if each not in source] == []


def test_our_command_opens_with_our_own_words(project):
    command = [sys.executable, "-c", "from devicebench.cli import main; main()", "run", "download"]
    project.write()
    ended = subprocess.run([*command, "--configfile", "study.yaml"], capture_output=True, text=True, cwd=project.folder)
    assert ended.returncode == 0 and "profile" not in ended.stderr and "filesystem" not in ended.stderr
