import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from devicebench.config.techniques import NotApplicable
from devicebench.fast.products import taps_of
from devicebench.fast.rewrite import Rewrites
from support import tiny
from test_fast import RECIPE, follows, losses
from test_fourier import pair

LAYOUTS = st.sampled_from([torch.contiguous_format, torch.channels_last])


def assert_same_layer(layer, technique, x):
    """Returns whether the technique was used."""
    x.requires_grad_()
    rewrites = Rewrites(layer, [technique])
    with rewrites:
        ours = layer(x)
    true = layer(x)
    gradients = [torch.autograd.grad(each.sin().sum(), [x, *layer.parameters()]) for each in (ours, true)]
    torch.testing.assert_close([ours, *gradients[0]], [true, *gradients[1]], rtol=1e-4, atol=1e-4)
    masks = [(torch.manual_seed(0), nn.functional.dropout(each) == 0)[1] for each in (ours, true)]
    assert torch.equal(*masks)
    try:
        rewrites.refuse_unused()
    except NotApplicable:
        return False
    return True


@settings(derandomize=True, max_examples=200, deadline=None)
@given(pair(1, 3), pair(3, 5), pair(1, 2), pair(1, 2), st.booleans(), LAYOUTS, LAYOUTS)
def test_a_small_convolution_keeps_its_values_gradients_and_layout(size, kernel, stride, padding, bias, ours, theirs):
    if all(side + 2 * pad >= length for side, pad, length in zip(size, padding, kernel, strict=True)):
        conv = nn.Conv2d(2, 3, kernel, stride, padding, bias=bias).to(memory_format=ours)
        is_used = assert_same_layer(conv, "small_conv", torch.randn(5, 2, *size).contiguous(memory_format=theirs))
        assert is_used == (taps_of(conv, *size) is not None)


def test_a_small_convolution_follows_a_changed_stride():
    conv, x = nn.Conv2d(2, 3, 3, padding=1), torch.randn(5, 2, 2, 2)
    rewrites = Rewrites(conv, ["small_conv"])
    for conv.stride in [(1, 1), (2, 2)]:
        with rewrites:
            ours = conv(x)
        torch.testing.assert_close(ours, conv(x))
    rewrites.refuse_unused()


@pytest.mark.parametrize(
    ("side", "options", "taps"),
    [
        (1, {}, [4]),
        (2, {"stride": 2}, [4, 5, 7, 8]),
        (2, {}, [4, 5, 7, 8, 3, 4, 6, 7, 1, 2, 4, 5, 0, 1, 3, 4]),
        (3, {}, None),
        (1, {"groups": 2}, None),
        (1, {"dilation": 2}, None),
        (2, {"padding_mode": "reflect"}, None),
    ],
)
def test_which_convolutions_become_products(side, options, taps):
    found = taps_of(nn.Conv2d(2, 2, 3, padding=1, **options), side, side)
    assert taps == (found if found is None else found.flatten().tolist())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(160,), (1, 160), (7, 160), (3, 5, 160)])
def test_a_linear_layer_keeps_its_values_gradients_and_layout(shape, bias):
    assert assert_same_layer(nn.Linear(160, 130, bias), "linear_as_conv", torch.randn(shape))
    assert assert_same_layer(nn.Linear(160, 130, bias), "linear_as_conv", torch.randn(shape[::-1]).movedim(0, -1))


def test_other_linear_layers_are_left_alone():
    assert not assert_same_layer(nn.Linear(16, 16), "linear_as_conv", torch.randn(4, 16))
    assert not assert_same_layer(nn.Linear(128, 128), "linear_as_conv", torch.randn(0, 128))
    assert not assert_same_layer(nn.Linear(128, 128).double(), "linear_as_conv", torch.randn(4, 128).double())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")
def test_even_one_thread_is_sent_to_the_library_of_convolutions():
    layer, threads = nn.Linear(128, 128), torch.get_num_threads()
    torch.set_num_threads(1)
    with Rewrites(layer, ["linear_as_conv"]), torch.profiler.profile() as profile:
        layer(torch.randn(256, 128))
    torch.set_num_threads(threads)
    assert "aten::mkldnn_convolution" in {event.key for event in profile.key_averages()}


@pytest.mark.parametrize("layout", [[], ["channels_last"]])
def test_training_follows_baseline_step_by_step(project, layout):
    (project.folder / "net.py").write_text(
        "from torch import nn\n\n\ndef net():\n"
        "    features = [nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(2), nn.Conv2d(8, 32, 3, padding=1), nn.Flatten()]\n"
        "    return nn.Sequential(*features, nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 3))\n"
    )
    experiment = tiny(model="net.py:net", optimizer={"name": "sgd", "lr": 0.05}, **RECIPE)
    work = project.write(experiment, modes=["baseline"]).workload()
    assert follows(losses(work, ["resident", "small_conv", "linear_as_conv", *layout]), losses(work, None))
