import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedtd_fast
from fedtd_fast.errors import InputError

QUICK = {"clients": 4, "rounds": 1, "local_epochs": 1, "defense": "fedavg", "threads": 1}


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(101), "income": rng.normal(5e4, 1e4, 101), "same": 3, "client": "north"})
    frame["label"] = np.where(frame.income > 5e4, "rich", "poor")
    frame.loc[50:, "client"], frame.loc[7, "label"] = "south", ""
    frame.to_csv(tmp_path / "t.csv", index=False)
    return frame, tmp_path / "t.csv"


def test_a_table_is_split_by_class_and_standardised(build, table):
    frame, path = table
    data = build(path, partition="natural", clients=2)
    assert (data.class_names, data.feature_names) == (("poor", "rich"), ("income", "same"))
    assert data.test_labels.bincount().tolist() == [(frame.label == name).sum() // 5 for name in data.class_names]
    inputs = data.clients.inputs.numpy()
    np.testing.assert_allclose([inputs.mean(0), inputs.std(0)], [[0, 0], [1, 0]], atol=1e-5)
    income = inputs[:, 0] * data.clients.std[0].item() + data.clients.mean[0].item()
    rows = frame.iloc[abs(income[:, None] - frame.income.to_numpy()).argmin(1)]
    assert rows.label.tolist() == [data.class_names[label] for label in data.clients.labels]
    assert rows.client.tolist() == np.repeat(data.client_names, data.clients.ptr.diff()).tolist()
    assert "1 rows have no label and were left out, from row 9 on." in data.notes


def test_a_table_runs_with_the_default_attack_and_its_own_clients(table):
    result = fedtd_fast.run(dataset=table[1], partition="natural", malicious=0.5, rounds=1, defense="fedavg")
    assert (result.config["clients"], result.config["set"]["attack.columns"]) == (2, ["same"])
    assert "Class 0, the default attack.target, is 'poor'" in result.notes[0]
    assert fedtd_fast.run(**result.config).history[0]["accuracy"] == result.accuracy


def write_images(folder, classes=("cat", "dog"), count=10, shape=(16, 18), ending="png"):
    """Every pixel of an image is 100 times its class, plus its number."""
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.fromarray(np.full(shape, 100 * label + number, np.uint8)).save(folder / name / f"{number}.{ending}")


def test_images_keep_their_pixels_and_classes(read, tmp_path):
    write_images(tmp_path)
    (tmp_path / "cat/Thumbs.db").touch()
    (tmp_path / "cat/.hidden.png").touch()
    samples = read(tmp_path)
    assert (samples.train.inputs.shape, samples.test.inputs.shape) == ((16, 1, 16, 18), (4, 1, 16, 18))
    pixels = np.r_[samples.train.inputs, samples.test.inputs][:, 0, 0, 0]
    assert sorted(pixels) == [*range(10), *range(100, 110)]
    np.testing.assert_array_equal(np.r_[samples.train.labels, samples.test.labels], pixels // 100)
    scaled = samples.train.inputs / 255
    np.testing.assert_allclose([*samples.mean, *samples.std], [scaled.mean(), scaled.std()])
    assert samples.class_names == ("cat", "dog") and "cat/Thumbs.db" in samples.dropped[0]
    assert fedtd_fast.run(dataset=tmp_path, **QUICK).config["set"]["attack.target"] == 0


def test_images_may_come_split_and_in_several_sizes(read, tmp_path):
    write_images(tmp_path / "Train", shape=(40, 20, 3), ending="JPG")
    write_images(tmp_path / "test", ["dog"], 3)
    samples = read(tmp_path)
    assert samples.train.inputs.shape == (20, 3, 32, 32) and samples.test.labels.tolist() == [1, 1, 1]
    assert "resized to 32 x 32" in samples.notes[1]
    write_images(tmp_path / "test", ["cow"], 1)
    with pytest.raises(InputError, match="no training images, of the class 'cow'"):
        read(tmp_path)


def test_a_wrong_image_is_named(read, tmp_path, monkeypatch):
    write_images(tmp_path, count=5)
    Image.fromarray(np.full((16, 18), 3000, np.uint16)).save(tmp_path / "dog/3.png")
    with pytest.raises(InputError, match=r"3.png.*more than 8 bits"):
        read(tmp_path)
    (tmp_path / "dog/3.png").write_text("%!PS-Adobe-3.0 EPSF-3.0")
    with pytest.raises(InputError, match=r"3.png.*not in the expected format"):
        read(tmp_path)
    monkeypatch.setattr("fedtd_fast.importers.samples.images.MAX_PIXELS", 100)
    with pytest.raises(InputError, match="limit of 100 pixels"):
        read(tmp_path)
