import gzip
import struct
import zipfile

import numpy as np
import pytest
import torch

from fedtd_fast.errors import InputError

IMAGES = np.random.default_rng(0).integers(256, size=(40, 28, 28), dtype=np.uint8)
LABELS = np.arange(40, dtype=np.uint8) % 10


def idx(array):
    code = 8 if array.dtype == np.uint8 else 12
    return struct.pack(f">4B{array.ndim}I", 0, 0, code, array.ndim, *array.shape) + array.tobytes()


def raw(federation, inputs):
    return ((inputs * federation.clients.std + federation.clients.mean) * 255).round().numpy()[:, 0]


@pytest.fixture
def mnist(tmp_path):
    """The training files are gzipped and the test files not."""
    (folder := tmp_path / "MNIST/raw").mkdir(parents=True)
    for name, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS)):
        (folder / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(idx(array[:30])))
        (folder / f"t10k-{name}-ubyte").write_bytes(idx(array[30:]))
    return folder


def test_samples_keep_their_pixels_labels_and_places(build, mnist):
    federation = build("MNIST", clients=4, partition="noise", partition__sigma=0.3)
    clients = federation.clients
    assert (federation.kind, federation.classes, len(clients)) == ("image", 10, 4)
    assert sorted(clients.index.tolist()) == list(range(30)) and clients.ptr.tolist() == [0, 8, 16, 23, 30]
    expected = torch.from_numpy(IMAGES[clients.index, None]) / 255
    torch.testing.assert_close(clients.inputs, (expected - 0.1307) / 0.3081)
    torch.testing.assert_close(clients.inputs, clients.normalize(expected))
    assert clients.labels.tolist() == LABELS[clients.index].tolist()
    assert clients.noise.tolist() == pytest.approx([0, 0.1, 0.2, 0.3])
    np.testing.assert_array_equal(raw(federation, federation.test_inputs), IMAGES[30:])
    assert "40 of the 70,000" in federation.notes[0]
    assert {part.device.type for part in vars(clients.to("meta")).values() if torch.is_tensor(part)} == {"meta"}
    with pytest.raises(InputError, match="only for the datasets cifar10"):
        federation.edge_cases()


def test_a_subset_is_noted_and_is_the_same_for_every_seed(build, mnist):
    first, second = (build("mnist", clients=2, data__train_size=12, data__test_size=4, seed=seed) for seed in (0, 1))
    assert len(first.clients.index) == 12 and set(first.clients.index.tolist()) == set(second.clients.index.tolist())
    np.testing.assert_array_equal(raw(first, first.clients.inputs), IMAGES[first.clients.index])
    assert len(first.test_labels) == 4 and torch.equal(first.test_inputs, second.test_inputs)
    assert "12 of 30 training" in first.notes[1] and "4 of 10 test" in first.notes[2]


def test_writers_come_from_qmnist_if_its_digits_agree(build, mnist, tmp_path):
    (tmp_path / "QMNIST/raw").mkdir(parents=True)
    path, table = tmp_path / "QMNIST/raw/qmnist-train-labels-idx2-int", np.zeros((30, 8), ">i4")
    table[:, 0], table[:, 2] = LABELS[:30], 2000 + np.arange(30) % 3
    path.write_bytes(idx(table))
    clients = build("mnist", partition="natural", clients=3).clients
    assert sorted((clients.index % 3).view(3, 10).tolist()) == [[0] * 10, [1] * 10, [2] * 10]
    path.write_bytes(idx(table[::-1]))
    with pytest.raises(InputError, match="digits differ"):
        build("mnist", partition="natural", clients=3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte.gz", gzip.compress(idx(IMAGES))[:999], "truncated"),
        ("t10k-images-idx3-ubyte", idx(IMAGES)[:999], "truncated"),
        ("t10k-images-idx3-ubyte", b"<html>", "web page"),
        ("t10k-images-idx3-ubyte", struct.pack(">4I", 0x803, 2**31, 28, 28), "past the limit"),
        ("t10k-images-idx3-ubyte", idx(LABELS), "images of shape"),
        ("t10k-labels-idx1-ubyte", idx(LABELS), "found 10 samples"),
    ],
    ids=range(6),
)
def test_a_wrong_file_is_named(build, mnist, name, content, message):
    (mnist / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        build("mnist")


@pytest.mark.parametrize(("split", "first_label", "classes"), [("digits", 0, 10), ("letters", 1, 26)])
def test_emnist_is_read_upright_from_its_archive(build, tmp_path, split, first_label, classes):
    (tmp_path / "EMNIST/raw").mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / "EMNIST/raw/gzip.zip", "w") as archive:
        for part in ("train", "test"):
            for name, array in (("images-idx3", IMAGES.swapaxes(1, 2)), ("labels-idx1", LABELS + first_label)):
                archive.writestr(f"gzip/emnist-{split}-{part}-{name}-ubyte.gz", gzip.compress(idx(array)))
    federation = build("emnist", data__split=split)
    np.testing.assert_array_equal(raw(federation, federation.test_inputs), IMAGES)
    assert (federation.test_labels.tolist(), federation.classes) == (LABELS.tolist(), classes)


@pytest.mark.parametrize(("name", "partition"), [("mnist", "natural"), ("Fashion_MNIST", "iid")])
def test_the_real_sets_are_whole_and_standardised(build, data_root, name, partition):
    federation = build(name, data_root=data_root, partition=partition, clients=539)
    assert (len(federation.clients.labels), len(federation.test_labels), federation.notes) == (60_000, 10_000, ())
    assert [float(value) for value in torch.std_mean(federation.clients.inputs)] == pytest.approx([1, 0], abs=1e-3)
    if partition == "natural":
        assert [int(size) for size in federation.clients.ptr.diff().aminmax()] == [19, 131]
