"""Every kind of stored file, truncated, zeroed and with bits flipped, gives the undamaged result or a refusal."""

import json
import random

import pytest
import safetensors.torch
import torch

import fedtd_fast
from fedtd_fast import InputError, cache
from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation
from fedtd_fast.models import model_file
from fedtd_fast.storage import checksums
from fedtd_fast.studies import jobs
from fedtd_fast.studies.results import open_study

TINY = {"clients": 2, "rounds": 2, "local_epochs": 1, "attack": "none", "defense": "fedavg", "device": "cpu"}
SMALL = {"data.nodes": 60, "data.classes": 2, "data.features": 6, "data.words": 2, "model.hidden": 4}


def damage(path, cases=90):
    """Leaves the file damaged in another way at each step, and whole at the end."""
    whole, rng = path.read_bytes(), random.Random(path.suffix)
    for case in range(cases):
        data, at = bytearray(whole), rng.randrange(len(whole))
        if case % 3 == 0:
            del data[at:]
        elif case % 3 == 1:
            end = rng.choice((len(data), min(len(data), at + rng.randrange(1, 64))))
            data[at:end] = bytes(end - at)
        else:
            for place in (at, *rng.sample(range(len(data)), rng.choice((0, 0, 3)))):
                data[place] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        yield
    path.write_bytes(whole)


def plain(tensors):
    return {name: (values.dtype, values.tolist()) for name, values in tensors.items()}


@pytest.fixture
def study(tmp_path):
    lines = [f"{name} = {value!r}" for name, value in TINY.items()]
    (tmp_path / "study.toml").write_text("\n".join([*lines, *(f"set.{name} = {at}" for name, at in SMALL.items())]))
    return lambda: fedtd_fast.run_study(tmp_path / "study.toml", tmp_path / "out", workers=0)


def test_a_damaged_cache_entry_is_made_again(private_cache, caplog):
    tensors, made = {"weights": torch.arange(1.0, 200), "none": torch.zeros(0), "flag": torch.tensor(True)}, []

    def fetch():
        caplog.clear()
        return plain(cache.cached("test", {}, lambda: made.append(1) or tensors, code=[]))

    assert fetch() == fetch() == plain(tensors) and len(made) == 1
    for _ in damage(next(private_cache.glob("test/*.safetensors"))):
        made.clear()
        assert fetch() == plain(tensors)
        assert bool(made) == ("is damaged" in caplog.text)


def test_a_damaged_model_is_refused(tmp_path):
    fedtd_fast.run(**TINY, **SMALL, out=tmp_path)
    tensors, description = model_file.read(tmp_path)
    for _ in damage(tmp_path / model_file.FILE_NAME, 300):
        try:
            found = model_file.read(tmp_path)
        except InputError as error:
            assert model_file.FILE_NAME in str(error)
        else:
            assert (plain(found[0]), found[1]) == (plain(tensors), description)


def test_a_damaged_checkpoint_is_not_resumed(tmp_path, caplog):
    federation, path = Federation(Config.from_options(TINY | SMALL)), tmp_path / "cell.checkpoint"
    start = federation.state()
    federation.step()
    state, history = federation.state(), list(federation.history)
    jobs._save_checkpoint(federation, path, {})

    def resumed():
        caplog.clear()
        federation.restore(start, [])
        jobs._resume(federation, path, {})
        return plain(federation.state()), federation.history

    for _ in damage(path):
        assert resumed() == ((plain(start), []) if "is damaged" in caplog.text else (plain(state), history))
    # As the first release wrote it.
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes())))
    assert resumed() == (plain(state), history)


@pytest.mark.parametrize("pattern", ["study.json", "cells/*.json", "details/*.json.gz"])
def test_a_damaged_study_is_refused_and_then_run_again(study, caplog, pattern):
    def contents(saved):
        return saved, saved.details(saved.cells[0])

    whole = contents(first := study())
    path, refused = next(first.folder.glob(pattern)), 0
    for _ in damage(path):
        try:
            assert contents(open_study(first.folder)) == whole
        except InputError as error:
            refused += 1
            assert "damaged" in str(error)
    assert refused > 80
    path.write_bytes(path.read_bytes()[:-30] + bytes(30))
    again, details = contents(study())
    assert again.cells[0].result["accuracy"] == first.cells[0].result["accuracy"]
    assert details["label_counts"] == whole[1]["label_counts"]
    assert ("must run again" in caplog.text) == (pattern != "study.json")


def test_a_cell_without_a_checksum_opens_unless_it_lacks_a_part(study):
    first = study()
    record = json.loads((path := next(first.folder.glob("cells/*.json"))).read_text())
    del record["checksum"]
    path.write_text(json.dumps(record))
    assert open_study(first.folder) == first
    del record["result"]["config"]
    path.write_text(json.dumps(record))
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        fedtd_fast.load_study(first.folder)
    assert study().cells[0].result["config"] == first.cells[0].result["config"]


def test_damage_to_the_name_of_the_checksum_does_not_turn_it_off():
    record = checksums.sealed({"accuracy": 80})
    with pytest.raises(checksums.Damaged):
        checksums.unsealed({"accuracy": 90, "checksul": record["checksum"]})
