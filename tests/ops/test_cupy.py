"""CuPy arrays, streams and a second GPU. Only a real GPU runs these."""

import numpy as np
import pytest
import torch

from fedtd_fast import ops

ROWS = np.random.default_rng(0).standard_normal((300, 40), "float32")
DEGREES = ops.reference.virtual_degrees(torch.from_numpy(ROWS), torch.zeros(300), 0.2).tolist()
BUSY_CYCLES = 10**8


@pytest.fixture(params=["first", "second"])
def index(request, gpu):
    """The GPU that holds the arrays. The current one is always the first."""
    number = int(request.param == "second")
    if gpu.type != "cuda" or torch.cuda.device_count() <= number:
        pytest.skip(f"there is no {request.param} real GPU")
    return number


def test_a_cupy_array_is_read_after_its_stream_has_written_it(gpu, index):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Device(index):
        stream = cupy.cuda.Stream(non_blocking=True).use()
        rows, homophily, late = cupy.asarray(ROWS), cupy.zeros(300), cupy.zeros((40, 300), "float32")
        late[:] = 0 * rows.T  # Compiles the copy before the race.
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr, index)):
            torch.cuda._sleep(BUSY_CYCLES)
        late[:] = rows.T
    try:
        degrees = ops.virtual_degrees(late.T, homophily, 0.2)
        assert cupy.cuda.Device().id == 0 and degrees.device.id == index
        with degrees.device:
            assert degrees.tolist() == DEGREES
    finally:
        with cupy.cuda.Device(index):
            cupy.cuda.Stream.null.use()


def test_a_kernel_runs_on_the_current_stream_of_its_tensors_gpu(gpu, index):
    device = torch.device("cuda", index)
    rows, late = torch.from_numpy(ROWS).to(device), torch.zeros(300, 40, device=device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(BUSY_CYCLES)
        late.copy_(rows)
        with torch.cuda.device(0):
            degrees = ops.virtual_degrees(late, torch.zeros(300), 0.2)
            assert torch.cuda.current_device() == 0 and degrees.device == device
        assert degrees.tolist() == DEGREES
