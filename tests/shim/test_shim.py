"""The shim must compute what CUDA's manual says, and refuse what a GPU would hang on or reject."""

import ctypes

import numpy as np
import pytest

from fedtd_fast.ops import _extension

pytestmark = [pytest.mark.native, pytest.mark.skipif("shim" not in _extension.TARGETS, reason="built without the shim")]


def run(name, size=1, blocks=(1, 1), threads=(32, 1), shared_bytes=0, cooperative=False):
    scenario = ctypes.CDLL(_extension._native.__file__).shim_scenario
    scenario.restype = ctypes.c_char_p
    out = np.zeros(size, np.int32)
    shape = (ctypes.c_uint * 5)(*blocks, *threads, shared_bytes)
    if error := scenario(name.encode(), shape, ctypes.c_bool(cooperative), ctypes.c_void_p(out.ctypes.data)):
        raise RuntimeError(error.decode())
    return out.tolist()


def test_every_thread_runs_once():
    assert run("indices", 3 * 2 * 5 * 7, blocks=(3, 2), threads=(5, 7)) == [1] * 210


def test_an_empty_grid_does_nothing():
    assert run("indices", blocks=(0, 1)) == [0]


@pytest.mark.parametrize("threads", [1, 33, 1024])
def test_shared_memory_crosses_a_barrier(threads):
    mirrored = np.arange(2 * threads).reshape(2, -1)[:, ::-1].ravel().tolist()
    assert run("mirror", 2 * threads, (2, 1), (threads, 1), 4 * threads) == mirrored


def test_a_missing_barrier_shows_in_both_directions():
    first, second = (run("mirror without a barrier", 2, threads=(2, 1), shared_bytes=8) for _ in range(2))
    assert sorted([first, second]) == [[-1, 0], [1, -1]]


@pytest.mark.parametrize("threads", [32, 96])
def test_block_sums_in_a_row(threads):
    for _ in range(2):
        assert run("two block sums", threads, threads=(threads, 1)) == [sum(range(threads)) + 10000 * threads] * threads


def test_shuffles_stay_within_their_width():
    broadcast, down, up, across, ballot, count = np.reshape(run("shuffles", 192), (6, 32)).tolist()
    assert broadcast == [3] * 16 + [19] * 16
    assert down == [*range(3, 16), 13, 14, 15, *range(19, 32), 29, 30, 31]
    assert up == [0, 1, 2, *range(13), 16, 17, 18, *range(16, 29)]
    assert across == [*range(16), *range(16)]  # a lane may read an earlier group, but not a later one
    assert ballot == [0x01010101] * 32
    assert count == [5] * 32


def test_half_warps_take_different_paths():
    halves = np.arange(64).reshape(4, 16)
    sums = [np.repeat(row.reshape(-1, 2 << half).sum(1), 2 << half) for half, row in enumerate(halves)]
    for _ in range(2):
        assert run("half warps apart", 64, threads=(64, 1)) == np.concatenate(sums).tolist()


def test_cooperative_blocks_wait_for_each_other_and_keep_their_own_shared_memory():
    assert run("wait for all blocks", 5, blocks=(4, 1), cooperative=True) == [4, 4, 104, 204, 304]


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("barrier in a branch", {}, "divergent barrier"),
        ("two barriers", {}, "divergent barrier at lines"),
        ("shuffle in a branch", {}, "divergent shuffle"),
        ("wrong mask", {}, "not in its own mask"),
        ("wait for all blocks", {"blocks": (2, 1)}, "deadlock"),
        ("indices", {"threads": (1025, 1)}, "too many threads"),
        ("indices", {"threads": (0, 1)}, "empty"),
        ("indices", {"blocks": (1, 65536)}, "too many blocks"),
        ("indices", {"shared_bytes": 49 << 10}, "shared memory"),
        ("indices", {"blocks": (7, 1), "cooperative": True}, "resident"),
    ],
)
def test_refuses_and_recovers(name, shape, message):
    with pytest.raises(RuntimeError, match=message):
        run(name, **shape)
    assert run("indices", 32) == [1] * 32
