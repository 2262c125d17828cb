"""The batched trainer's kernels against dense torch, at widths either side of each strip."""

import pytest
import torch

from fedtd_fast.ops import ragged, softmax
from fedtd_fast.ops.graph_layer import GraphLayer
from fedtd_fast.ops.segments import Segments, matmul
from fedtd_fast.ops.sparse import Pattern, Sparse

SIZES = [5, 0, 1, 14]
ROWS = sum(SIZES)


def leaves(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]


def clients(device="cpu"):
    return Segments(ragged.ptr_of(torch.tensor(SIZES)).to(device))


def pattern(device):
    """Columns repeat and come in any order, and some rows are empty."""
    offsets = ragged.ptr_of(torch.arange(ROWS) % 4)
    return Pattern(offsets.to(device), (torch.arange(int(offsets[-1])) ** 2 % ROWS).to(device), ROWS)


def assert_same_with_gradients(ours, expected, inputs):
    found = [(out, *torch.autograd.grad(out.sin().sum(), inputs, retain_graph=True)) for out in (ours, expected)]
    torch.testing.assert_close(*([values.cpu() for values in parts] for parts in found), atol=2e-4, rtol=1e-4)


def check_layer(device, depth, width):
    rows, entries = clients(device), pattern(device)
    inputs = x, weights, biases, values = leaves(
        device, (ROWS, depth), (4, width, depth), (4, width), len(entries.rows)
    )
    numbers = torch.arange(4, device=device)
    layer = GraphLayer(Sparse(entries, values), rows, numbers, relu=True, dropout=0.25, key=7)
    product = (weights[rows.owner] @ (x * rows.draw(7, numbers, (depth,), 0.25))[..., None])[..., 0]
    messages = values[:, None] * product[entries.columns.long()]
    expected = biases[rows.owner].index_add(0, entries.rows, messages).relu()
    for ours in (layer(x, weights, biases), layer.in_steps(x, weights, biases, values)):
        assert_same_with_gradients(ours, expected, inputs)


def test_a_layer_at_every_width(instruction_set):
    for width in (1, 2, 3, 5, 7, 8, 9, 17, 31, 32, 33, 70):
        check_layer("cpu", 1 + 70 % width, width)


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 5, 1024), (7, 6, 1031), (65, 3, 1100), (0, 2, 1024)])
def test_a_product_with_wide_weights(instruction_set, rows, depth, width):
    inputs = x, weights = leaves("cpu", (rows, depth), (depth, width))
    assert_same_with_gradients(matmul(x, weights), x @ weights, inputs)


def test_a_layer_on_every_device(device):
    check_layer(device, 3, 5)


def test_dropout_keeps_its_share_and_the_mean():
    factors = clients().draw(3, torch.arange(4), (5000,), 0.3)
    assert factors.unique().tolist() == pytest.approx([0, 1 / 0.7]) and factors.mean() == pytest.approx(1, abs=0.01)
    assert not torch.equal(factors[0], factors[5])


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_quick_softmax_is_torchs(instruction_set, name):
    for shape in ((0, 3), (1, 1), (37, 7), (16, 48), (3, 49)):
        (x,) = leaves("cpu", shape)
        ours = softmax.diverted(lambda values: getattr(5 * values, name)(dim=-1), x)
        assert ("_SoftmaxBackward" in ours.grad_fn.name()) == (shape[1] <= softmax.WIDEST)
        assert_same_with_gradients(ours, getattr(5 * x, name)(1), [x])
    odd = torch.tensor([[0, -torch.inf, 1e4], [torch.nan, 0, 0], [0, torch.nan, 0], [torch.inf, 0, 0]])
    torch.testing.assert_close(getattr(softmax, name)(odd), getattr(odd, name)(1), equal_nan=True)
