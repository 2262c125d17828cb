import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fedtd_fast.errors import InputError
from fedtd_fast.importers.named.cinic import CLASSES

PHOTOS = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)


def photos(federation, inputs):
    return ((inputs * federation.clients.std + federation.clients.mean) * 255).round().permute(0, 2, 3, 1).numpy()


def write_batches(folder, names, label_key):
    folder.mkdir(parents=True)
    for number, name in enumerate(names):
        rows = [
            np.concatenate([photo[..., colour].ravel() for colour in range(3)]) for photo in PHOTOS[2 * number :][:2]
        ]
        (folder / name).write_bytes(pickle.dumps({"data": np.array(rows), label_key: [number, 9]}, 3))


@pytest.fixture
def cifar10(tmp_path):
    folder = tmp_path / "CIFAR10/cifar-10-batches-py"
    write_batches(folder, [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"], "labels")
    return folder


@pytest.mark.parametrize("packed", [False, True])
def test_cifar10_from_its_folder_or_archive(build, cifar10, packed):
    if packed:
        shutil.make_archive(cifar10.parent / "cifar-10-python", "gztar", cifar10.parent, cifar10.name)
        shutil.rmtree(cifar10)
    federation = build("CIFAR-10", clients=1)
    torch.testing.assert_close(federation.clients.inputs, torch.from_numpy(PHOTOS[:10]).permute(0, 3, 1, 2) / 127.5 - 1)
    assert federation.clients.inputs.is_contiguous()
    assert federation.clients.labels.tolist() == [0, 9, 1, 9, 2, 9, 3, 9, 4, 9]
    np.testing.assert_array_equal(photos(federation, federation.test_inputs), PHOTOS[10:])


def test_a_damaged_or_missing_batch_is_named(build, cifar10):
    (cifar10 / "data_batch_3").write_bytes((cifar10 / "data_batch_3").read_bytes()[:500])
    with pytest.raises(InputError, match=r"data_batch_3.*truncated"):
        build("cifar10")
    (cifar10 / "data_batch_3").unlink()
    with pytest.raises(InputError, match="lacks data_batch_3"):
        build("cifar10")


def test_edge_cases_are_read_when_asked_for(build, cifar10, tmp_path):
    federation = build("cifar10")
    (tmp_path / "Southwest").mkdir()
    for part, images in (("train", PHOTOS[:3]), ("test", PHOTOS[3:5])):
        (tmp_path / f"Southwest/southwest_images_new_{part}.pkl").write_bytes(pickle.dumps(images, 3))
    train, test = federation.edge_cases()
    np.testing.assert_array_equal(photos(federation, train), PHOTOS[:3])
    np.testing.assert_array_equal(photos(federation, test), PHOTOS[3:5])


def test_cifar100_where_torchvision_keeps_it(build, tmp_path):
    write_batches(tmp_path / "cifar-100-python", ["train", "test"], "fine_labels")
    federation = build("cifar100", clients=1)
    assert (federation.classes, federation.test_labels.tolist()) == (100, [1, 9])
    np.testing.assert_array_equal(photos(federation, federation.clients.inputs), PHOTOS[:2])


@pytest.fixture
def cinic(tmp_path):
    for number, part in enumerate(["train"] * 6 + ["test"] * 3 + ["valid"] * 3):
        (folder := tmp_path / "CINIC10" / part / CLASSES[number % 10]).mkdir(parents=True)
        Image.fromarray(PHOTOS[number, ..., 0] if number == 8 else PHOTOS[number]).save(folder / "n.png")
    return tmp_path / "CINIC10"


@pytest.mark.parametrize("packed", [False, True])
def test_cinic10_from_its_folders_or_archive(build, cinic, tmp_path, packed):
    if packed:
        shutil.move(shutil.make_archive(tmp_path / "CINIC-10", "gztar", cinic), cinic)
        shutil.rmtree(cinic / "train")
    federation = build("cinic10", clients=1)
    np.testing.assert_array_equal(photos(federation, federation.clients.inputs), PHOTOS[:6])
    np.testing.assert_array_equal(photos(federation, federation.test_inputs)[2], PHOTOS[8][..., [0, 0, 0]])
    assert federation.test_labels.tolist() == [6, 7, 8] and federation.augment


def test_a_changed_cinic_image_is_not_hidden_by_the_cache(build, cinic):
    build("cinic10", clients=1)
    Image.new("RGB", (33, 32)).save(cinic / "train/cat/n.png")
    with pytest.raises(InputError, match=r"cat.n.png: it is 33 x 32"):
        build("cinic10", clients=1)
    (cinic / "train/cat/n.png").write_bytes(b"GIF89a")
    with pytest.raises(InputError, match=r"cat.n.png.*expected format"):
        build("cinic10", clients=1)


def test_femnist_by_writer_with_or_without_letters(build, tmp_path):
    with pytest.raises(InputError, match="LEAF"):
        build("femnist")
    for part in ("train", "test"):
        (folder := tmp_path / "FEMNIST" / part).mkdir(parents=True)
        for writer, labels in (("f1", [1, 1, 61]), ("f2", [2, 30]), ("f3", [])):
            data = {writer: {"x": [[label / 255] * 784 for label in labels], "y": labels}}
            (folder / f"{writer}.json").write_text(json.dumps({"users": [writer], "user_data": data}))
    for protocol, classes, expected in (("default", 62, [[1, 1, 61], [2, 30]]), ("paper", 10, [[1, 1], [2]])):
        federation = build("femnist", partition="natural", clients=2, protocol=protocol)
        clients = federation.clients
        assert sorted(own.tolist() for own in clients.labels.split(clients.ptr.diff().tolist())) == expected
        assert federation.classes == classes
        torch.testing.assert_close(clients.inputs[:, 0, 5, 5], 1 - clients.labels / 255)
    (folder / "f2.json").write_text('{"user_data": {"f2": {"x": [[0.5')
    with pytest.raises(InputError, match=r"f2.json.*truncated"):
        build("femnist")


def test_the_real_leaf_shard_lies_within_the_real_subset(build, data_root):
    subset = build("femnist", data_root=data_root, partition="natural", clients=105)
    shard = build("femnist", data_root=data_root, data__folder="FEMNIST/leaf_sample")
    assert [int(size) for size in subset.clients.ptr.diff().aminmax()] == [7, 164]
    images = [{image.tobytes() for image in federation.test_inputs.numpy()} for federation in (shard, subset)]
    assert len(images[0]) == 76 and images[0] < images[1]
    assert subset.test_inputs[..., :5, :5].max() == 0, "the usual trigger must stand out from the corner"


def test_the_real_cifar10_subset_and_its_edge_cases(build, data_root):
    federation = build("cifar10", data_root=data_root, data__train_size=100, data__test_size=100)
    assert "25,000 of the 60,000" in federation.notes[0]
    assert [part.shape for part in federation.edge_cases()] == [(784, 3, 32, 32), (196, 3, 32, 32)]
