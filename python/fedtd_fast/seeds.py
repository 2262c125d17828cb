"""Random streams keyed by seed, purpose, round and client, so that no draw depends on what was drawn before."""

import hashlib

import numpy as np
import torch


def key(seed: int, purpose: str, *counters: int) -> int:
    """A 63-bit key for one use of randomness, such as `key(seed, "participants", round)`."""
    text = "/".join([str(int(seed)), purpose, *(str(int(counter)) for counter in counters)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def numpy_rng(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    return np.random.Generator(np.random.Philox(key(seed, purpose, *counters)))


def torch_rng(seed: int, purpose: str, *counters: int, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(key(seed, purpose, *counters))
