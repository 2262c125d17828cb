"""What a run's summary must say for its numbers to be read rightly."""

import dataclasses
import re

import pytest

import fedtd_fast
from fedtd_fast.cli.summary import print_summary

SMALL = {"rounds": 9, "defense": "fedavg", "data.nodes": 400, "attack.features": "fixed", "malicious": 0.05}


@pytest.mark.parametrize(("clients", "optimizer"), [(10, "adamw-kept"), (101, "adamw")])
def test_the_optimiser_the_victims_and_a_run_cut_short_are_shown(capsys, clients, optimizer):
    result = fedtd_fast.run(**SMALL, clients=clients, on_round=lambda _, record: record["round"] == 2)
    print_summary(dataclasses.replace(result, cut_short=True))
    out = capsys.readouterr().out
    assert re.search(f"Optimiser +{optimizer}, ", out) and "cut short after 2 of 9 rounds" in out
    assert 0 < result.victims < 30 and re.search(rf"Victims \(a count\) +{result.victims}\b", out)
    assert f"by {len(result.attackers)} of the clients" in out and "too few victims" in result.verdict
