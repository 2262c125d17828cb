import scipy.stats
import torch
from torch.nn import functional

from fedtd_fast.data import sample_draws

KEYS = sample_draws.keys_of(0, "test", items=torch.arange(2000))


def test_derive_gives_the_published_splitmix64_sequence():
    found = sample_draws.derive(torch.tensor(1234567), torch.arange(3)).tolist()
    assert [value % 2**64 for value in found] == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_draws_are_uniform_and_unrelated_between_places_and_purposes():
    draws = torch.cat([sample_draws.uniform(KEYS, purpose, 7) for purpose in "ab"], 1)
    assert scipy.stats.kstest(draws.flatten(), "uniform").pvalue > 0.01
    assert (draws.T.corrcoef() - torch.eye(14)).abs().max() < 0.1


def test_noise_is_gaussian_with_each_rows_deviation():
    noise = sample_draws.add_noise(torch.ones(2, 1000, 3, 2), KEYS.view(2, -1), torch.tensor([[0.0], [0.5]])) - 1
    assert not noise[0].any()
    assert scipy.stats.kstest(noise[1].flatten() / 0.5, "norm").pvalue > 0.01


def test_crops_are_exactly_the_windows_of_the_padded_image_and_their_mirrors():
    image = torch.arange(1.0, 2 * 9 * 10 + 1).view(2, 9, 10)
    padded = functional.pad(image, (4,) * 4, value=-1)
    windows = [padded[:, top : top + 9, left : left + 10] for top in range(9) for left in range(9)]
    expected = torch.stack(windows + [window.flip(2) for window in windows])
    crops = sample_draws.crop_and_flip(image.expand(2000, -1, -1, -1), KEYS, torch.full((2, 1, 1), -1.0))
    assert torch.equal(crops.unique(dim=0), expected.unique(dim=0))
