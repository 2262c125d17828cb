"""Triggers and packed features are reused between rounds, but never once they are out of date."""

import weakref
from dataclasses import dataclass

import torch

from fedtd_fast.attacks.own_features import OwnFeatures
from fedtd_fast.ops.fused.reuse import Latest


@dataclass
class AsLoudAsTheModel(OwnFeatures):
    def trigger(self, clients, victims, model):
        self.volume = float(model.norm())
        return super().trigger(clients, victims, model)


def test_a_built_in_trigger_is_made_once_for_the_same_victims(client_graphs, graph_attack):
    attack, model = graph_attack("renyi", client_graphs())
    first = attack.trigger(attack.own, torch.tensor([0, 1]), model)
    assert attack.trigger(attack.own, torch.tensor([0, 1]), -model) is first
    assert attack.trigger(attack.own, torch.tensor([0]), model).graph.num_nodes == first.graph.num_nodes - 4


def test_a_users_subclass_is_asked_for_its_trigger_each_time(client_graphs, graph_attack):
    (other, model), attack = graph_attack("renyi", client_graphs(), features="fixed"), AsLoudAsTheModel()
    attack.prepare(other.setup)
    clean = attack.own.features.to_dense()
    once, twice = (attack.trigger(attack.own, attack.chosen, gain * model).features.to_dense() for gain in (1, 2))
    assert (once != clean).any()
    torch.testing.assert_close(twice - clean, 2 * (once - clean))


def test_work_on_features_is_redone_after_any_change_and_freed_with_them():
    latest, values, rows = Latest(), torch.arange(4.0), torch.tensor([0, 2])

    def picked(indices):
        return latest.of(values, (indices,), lambda: values[indices])

    assert picked(rows) is picked(rows.clone())
    values += 10
    assert picked(rows).tolist() == [10, 12]
    rows[0] = 1
    assert picked(rows).tolist() == [11, 12]
    assert picked(torch.tensor([3])).tolist() == [13]
    result = weakref.ref(picked(rows))
    assert result() is not None
    values = None
    assert result() is None
