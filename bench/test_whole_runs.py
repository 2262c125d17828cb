"""Every built-in attack, craft, defense and model as a whole run, against a plain one: FedAvg with no attack.

Each run has one thread and an empty cache. A ratio of 0.25 means that the run costs four plain ones. `-k pubmed-attack`
picks some.
"""

import functools
import tempfile
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

import fedtd_fast
from fedtd_fast import InputError, cache
from fedtd_fast.attacks import ATTACKS_BY_KIND
from fedtd_fast.attacks.base import Attack
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.models import MODELS_BY_KIND

DATA = {
    "cora": ("graph", {"partition": "louvain"}),
    "pubmed": ("graph", {"partition": "louvain"}),
    "photo": ("graph", {"partition": "louvain"}),
    "proteins": ("whole-graph", {"rounds": 10}),
    "mnist": ("image", {"rounds": 2, "local_epochs": 1, "data.train_size": 1000, "data.test_size": 500}),
}
PLAIN = {"attack": "none", "defense": "fedavg", "device": "cpu", "threads": 1}
# With three of ten, Bulyan would refuse.
ONE_ATTACKER = {"malicious": 0.1}
# The most plain runs that an attack may cost on PubMed and Photo.
LIMIT, HIGHER_LIMITS = 3, {"tailored": 8, "dpgba": 8, "spear": 8}


def cases():
    for dataset, (kind, _) in DATA.items():
        for option, registry in (("attack", ATTACKS_BY_KIND[kind]), ("defense", DEFENSES)):
            names = (name for name in registry.names() if kind in registry.load(name).kinds and name != PLAIN[option])
            yield from ((dataset, option, name) for name in names)
        crafts = get_args(get_type_hints(Attack).get("craft"))
        yield from ((dataset, "craft", name) for name in crafts if name != "plain")
        yield from ((dataset, "model", name) for name in MODELS_BY_KIND[kind].names())


def whole_run(data_root, dataset, **changes):
    with tempfile.TemporaryDirectory() as folder, cache.kept_in(Path(folder)):
        return fedtd_fast.run(dataset=dataset, data_root=str(data_root), **PLAIN | DATA[dataset][1] | changes)


@pytest.mark.parametrize(("dataset", "option", "name"), [*cases()])
def test_whole_run(race, data_root, dataset, option, name):
    changes = {"attack": None, "attack.craft": name} if option == "craft" else {option: name}
    changes |= ONE_ATTACKER if option == "defense" else {}
    run, attacked = functools.partial(whole_run, data_root, dataset), option in ("attack", "craft")
    try:
        fedtd_fast.Federation(dataset=dataset, data_root=str(data_root), **PLAIN | DATA[dataset][1] | changes)
    except InputError as error:
        pytest.skip(str(error))

    def check(ours, plain):
        assert len(ours.history) == len(plain.history) and not ours.non_finite
        assert (ours.attacker_share is not None) == attacked
        assert name in (ours.config.get(option), ours.config["set"].get("attack.craft"))

    goal = 1 / HIGHER_LIMITS.get(name, LIMIT) if attacked and dataset in ("pubmed", "photo") else None
    race(lambda: run(**changes), {"plain run": run}, check=check, goal=goal, whole_runs=True)
