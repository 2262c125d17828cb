import pytest
import torch
from torch import nn

from fedtd_fast import settings
from fedtd_fast.errors import InputError
from fedtd_fast.models import SAMPLE_MODELS
from fedtd_fast.models.layout import Layout


@pytest.mark.parametrize(
    ("name", "shape", "classes", "count"),
    [
        ("cnn", (1, 28, 28), 10, 431_080),
        ("mlp", (91,), 9, 5_529),
        ("resnet18", (3, 32, 32), 10, 2_797_610),
        ("resnet18", (3, 32, 32), 100, 2_820_740),
        ("resnet34", (3, 32, 32), 10, 5_326_506),
        ("resnet50", (3, 32, 32), 10, 5_899_050),
    ],
)
def test_sizes_are_those_of_the_study(name, shape, classes, count):
    module = SAMPLE_MODELS.load(name)().build(shape, classes)
    layout = Layout.of(module, classes)
    assert layout.without_statistics().size == count
    assert name != "resnet18" or layout.size - count == 4_800
    assert module(torch.zeros(2, *shape)).shape == (2, classes)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 19, 23)])
@pytest.mark.parametrize("with_gradients", [True, False])
def test_the_cnn_equals_the_textbook_order_of_layers(shape, with_gradients):
    net = SAMPLE_MODELS.load("cnn")().build(shape, 10)
    stages = [layer for conv in (net.conv1, net.conv2) for layer in (conv, nn.ReLU(), nn.MaxPool2d(2))]
    plain = nn.Sequential(*stages, nn.Flatten(), net.fc1, nn.ReLU(), net.fc2)
    images = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    with torch.set_grad_enabled(with_gradients):
        torch.testing.assert_close(net(images), plain(images))


@pytest.mark.parametrize(("name", "shape"), [("cnn", (91,)), ("cnn", (1, 15, 28)), ("resnet18", (91,))])
def test_a_model_that_does_not_fit_the_data_says_so(name, shape):
    with pytest.raises(InputError, match="needs images"):
        SAMPLE_MODELS.load(name)().build(shape, 10)


@pytest.mark.parametrize(("given", "hidden"), [("8,4", (8, 4)), ("[8, 4]", (8, 4)), (8, (8,)), ([8], (8,)), ("", ())])
def test_hidden_widths_are_read_from_text_and_lists(given, hidden):
    assert settings.build(SAMPLE_MODELS.load("mlp"), {"hidden": given}).hidden == hidden
