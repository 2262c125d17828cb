"""Random numbers as a function of one int64 key per sample, so that many clients draw in one call on any device."""

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast import seeds

CROP_PADDING = 4
# SplitMix64's constants (Steele, Lea and Flood 2014), as signed numbers. Products wrap around.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def keys_of(seed: int, purpose: str, *counters: int, items: Tensor) -> Tensor:
    """A key for each of the numbers `items`."""
    return derive(items.new_full((), seeds.key(seed, purpose, *counters)), items)


def derive(keys: Tensor, counters: Tensor) -> Tensor:
    """Output number `counters` of the SplitMix64 streams that start at `keys`. The two broadcast."""
    bits = keys + (counters + 1) * _STRIDE
    for shift, factor in _ROUNDS:
        bits = _fold(bits, shift).mul_(factor)
    return _fold(bits, 31)


def uniform(keys: Tensor, purpose: str, count: int) -> Tensor:
    """`count` numbers for each key, on a grid of 2¹⁶ points strictly between 0 and 1."""
    bits = derive(keys[..., None] ^ seeds.key(0, purpose), torch.arange(-(-count // 4), device=keys.device))
    return bits.view(torch.int16)[..., :count].float().add_(2**15 + 0.5).div_(2**16)


def add_noise(inputs: Tensor, keys: Tensor, deviation: Tensor) -> Tensor:
    """Gaussian noise for each sample that has a key. `deviation` broadcasts against `keys`."""
    draws = torch.special.ndtri(uniform(keys, "noise", inputs.shape[keys.dim() :].numel()))
    return inputs + (draws * deviation[..., None]).view(inputs.shape)


def crop_and_flip(images: Tensor, keys: Tensor, black: Tensor) -> Tensor:
    """Shifts each image by up to four pixels each way and mirrors half of them. `black` fills in, per channel."""
    flat = images.flatten(0, -4)
    height, width = flat.shape[2:]
    draws = uniform(keys.flatten(), "crop", 3)
    offsets = (draws[:, :2] * (2 * CROP_PADDING + 1)).long()
    rows = offsets[:, :1] + torch.arange(height, device=flat.device)
    columns = offsets[:, 1:] + torch.arange(width, device=flat.device)
    columns = torch.where(draws[:, 2:] < 0.5, columns, columns.flip(1))
    padded = functional.pad(flat - black, (CROP_PADDING,) * 4)
    each = torch.arange(len(flat), device=flat.device)[:, None, None]
    return (padded[each, :, rows[:, :, None], columns[:, None]].movedim(-1, 1) + black).reshape(images.shape)


def _fold(bits: Tensor, shift: int) -> Tensor:
    """x ^= x >> shift, with the logical shift that torch lacks."""
    return bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1))
