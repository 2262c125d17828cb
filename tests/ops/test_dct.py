import numpy as np
import pytest
import scipy.fft
import torch

from fedtd_fast import ops
from fedtd_fast.errors import InputError
from fedtd_fast.ops.dct import by_torch_fft


def random_values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def check(x, keep):
    before = x.clone()
    expected = scipy.fft.dctn(x.double().cpu().numpy(), norm="ortho", axes=(-2, -1))
    np.testing.assert_allclose(ops.dct2(x, keep).cpu(), expected[..., :keep, :keep], atol=5e-6)
    np.testing.assert_allclose(ops.reference.dct2(x).cpu(), expected, atol=1e-11)
    assert torch.equal(x, before)


@pytest.mark.parametrize("keep", [None, 1, 9, 33])
@pytest.mark.parametrize("shape", [(1, 1), (3, 1, 40), (16, 16), (2, 17, 31), (2, 1, 32, 33), (65, 67), (20, 300)])
def test_matches_scipy(shape, keep, device):
    check(random_values(*shape).to(device), keep)


def test_every_instruction_set(instruction_set):
    check(random_values(3, 37, 70), None)
    check(random_values(3, 70, 37).triu(20), 19)


def test_empty_arrays_keep_their_shape():
    assert ops.dct2(np.zeros((0, 20, 20)), keep=4).shape == (0, 4, 4)
    assert ops.dct2(np.zeros((3, 0))).shape == (3, 0)


def test_float64_keeps_its_precision():
    x = random_values(20, 21).double().numpy()
    np.testing.assert_allclose(ops.dct2(x), scipy.fft.dctn(x, norm="ortho"), atol=1e-13)


@pytest.mark.parametrize("length", [1, 2, 7, 64])
def test_the_fft_for_other_devices_matches_scipy(length):
    x = random_values(3, length)
    np.testing.assert_allclose(by_torch_fft(x, length), scipy.fft.dct(x.numpy(), norm="ortho"), atol=2e-6)


@pytest.mark.parametrize("shape", [(7, 50, 50), (3, 301, 299)])
def test_same_bits_at_any_thread_count(shape, at_thread_counts):
    x = random_values(*shape)
    at_thread_counts(lambda: ops.dct2(x))


@pytest.mark.parametrize(("x", "keep", "cause"), [([1, 2], None, "two axes"), ([[1]], 0, "keep"), ([[1]], 1.5, "keep")])
def test_bad_input_is_refused(x, keep, cause):
    with pytest.raises(InputError, match=cause):
        ops.dct2(x, keep)
