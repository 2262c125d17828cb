import io
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats


@pytest.mark.parametrize("dtype", ["u1", ">i4", "<f8", "?"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_arrays_come_back_as_numpy_wrote_them(tmp_path, dtype, order):
    array = np.arange(12).reshape(3, 4).astype(dtype, order=order)
    np.savez_compressed(tmp_path / "a.npz", a=array)
    with formats.Npz(tmp_path / "a.npz") as arrays:
        np.testing.assert_array_equal(arrays["a"], array)
    np.testing.assert_array_equal(formats.pickled_array(formats.unpickle(pickle.dumps(array, 3))), array)


def test_a_pickle_cannot_run_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with pytest.raises(InputError, match="may hold only arrays"):
        formats.unpickle(pickle.dumps(Touches()))
    assert not (tmp_path / "touched").exists()


def test_arrays_of_objects_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", a=np.array([{}]))
    with formats.Npz(tmp_path / "a.npz") as arrays, pytest.raises(InputError, match="numbers were expected"):
        arrays["a"]


@pytest.mark.parametrize(("count", "message"), [(2**40, "past the limit of 8 GiB"), (2**29, "truncated")])
def test_a_header_is_not_trusted(tmp_path, count, message):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("a.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (count,)})
    with formats.Npz(tmp_path / "a.npz") as arrays, pytest.raises(InputError, match=message):
        arrays["a"]


def test_an_archive_member_past_the_limit_is_refused(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("large")
        member.size = 2000
        archive.addfile(member, io.BytesIO(bytes(2000)))
    monkeypatch.setattr(formats, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="past the limit"):
        list(formats.files_in(tmp_path / "a.tar.gz", lambda name: True))


def test_a_damaged_pickle_is_read_or_named():
    matrix = scipy.sparse.random(5, 4, 0.5, "csr", random_state=0)
    whole, rng = pickle.dumps(matrix, 3), np.random.default_rng(0)
    assert (formats.pickled_csr(formats.unpickle(whole)) != matrix).nnz == 0
    refused = 0
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + rng.bytes(1) + whole[place + 1 :]):
            try:
                with formats.reading(Path("matrix")):
                    formats.pickled_csr(formats.unpickle(damaged))
            except InputError as error:
                refused += "cannot read matrix" in str(error)
    assert refused > len(whole)
