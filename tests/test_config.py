from pathlib import Path

import pytest

from fedtd_fast.config import Config
from fedtd_fast.errors import InputError


@pytest.mark.parametrize(
    "options",
    [
        {"set": {"defense.tau": "0.6"}},
        {"set": ["defense.tau = 0.6"]},
        {"set": "defense.tau=0.6"},
        {"SET": {"Defense": {"TAU": "0.6"}}},
        {"defense.tau": "0.6"},
        {"defense.tau": "0.1", "set": ["defense.tau=0.2", "defense.tau=0.6"]},
    ],
)
def test_ways_to_give_a_setting(options):
    assert Config.from_options(options).section("defense") == {"tau": "0.6"}


def test_names_fold_to_lower_case_and_paths_do_not():
    config = Config.from_options(
        {
            "Local-Epochs": "2",
            "defense": " FedAvg",
            "attack": "Mine.py:Mine",
            "dataset": Path("G.npz"),
            "threads": "Auto",
        }
    )
    assert config == Config(local_epochs=2, defense="fedavg", attack="Mine.py:Mine", dataset="G.npz")


@pytest.mark.parametrize(("text", "size"), [("2GB", 2 * 10**9), ("1.5 MiB", 1_572_864), (4096, 4096), ("auto", None)])
def test_memory_budget(text, size):
    assert Config.from_options({"memory_budget": text}).memory_budget == size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"client": 3}, "Did you mean 'clients'"),
        ({"defence.tau": 1}, "Did you mean 'defense'"),
        ({"malicious": 30}, "malicious.*30"),
        ({"malicious": float("nan")}, "malicious"),
        ({"participation": 0}, "participation"),
        ({"clients": 2.5}, "clients"),
        ({"clients": True}, "clients is not a switch"),
        ({"clients": 2, "Clients": 3}, "given twice"),
        ({"seed": -1}, "seed"),
        ({"memory_budget": "plenty"}, "memory_budget"),
        ({"set": ["defense.tau"]}, "KEY=VALUE"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        Config.from_options(options)


@pytest.mark.parametrize("name", ["attack.scale", "train.learning_rate"])
@pytest.mark.parametrize("dataset", ["synthetic", "mnist"])
def test_a_number_past_float32_is_refused_before_any_data_are_read(dataset, name):
    from fedtd_fast.engine import preflight

    options = {"dataset": dataset, "attack": "renyi" if dataset == "synthetic" else "model-replacement", name: "1e300"}
    with pytest.raises(InputError, match=f"{name}: .*float32"):
        preflight.check_settings(Config.from_options(options))
