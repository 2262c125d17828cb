"""`data.row_length` reaches every row that the model sees: data, triggers, and a saved model's inputs."""

from dataclasses import dataclass

import pytest
import torch

import fedtd_fast
from fedtd_fast import InputError, load_model
from fedtd_fast.config import Config
from fedtd_fast.defenses.base import Defense
from fedtd_fast.importers.federate import federate

SMALL = {"clients": 4, "rounds": 3, "device": "cpu", "data.nodes": 300, "data.classes": 3, "data.features": 24}
SCALED = SMALL | {"data.row_length": 5}


def lengths(clients):
    return clients.features.to_dense().norm(dim=1)


@pytest.mark.parametrize("options", [{}, {"data.row_normalize": True}, {"partition.one_hop": True}])
def test_rows_keep_their_direction_and_get_the_length(options):
    raw, scaled = (federate(Config.from_options(base | options)).clients.features for base in (SMALL, SCALED))
    torch.testing.assert_close(scaled.to_dense(), 5 * torch.nn.functional.normalize(raw.to_dense()))


def test_triggers_are_scaled_in_training_and_in_prediction():
    trained, predicted = [], []

    @dataclass
    class Watching(Defense):
        def training_graphs(self, clients):
            trained.append(clients)
            return clients

        def predict(self, clients, run):
            predicted.append(clients)
            return run(clients)[0]

    fedtd_fast.run(**SCALED, defense=Watching, set={"attack.generator_steps": 5, "attack.volume": 30})
    for seen in (trained, predicted):
        assert any(len(clients.features.dense) for clients in seen)
        assert all(torch.allclose(lengths(clients), torch.tensor(5.0)) for clients in seen)
    assert trained[-1] is trained[-2]


def test_a_saved_model_scales_its_inputs(tmp_path):
    result = fedtd_fast.run(**SCALED, attack="none", defense="fedavg", out=tmp_path)
    clients = federate(Config.from_options(SMALL)).clients
    x, edges, model = clients.features.to_dense(), clients.graph.edge_index(), load_model(tmp_path)
    expected = model.net(5 * torch.nn.functional.normalize(x), edges)
    torch.testing.assert_close(model(x * (1 + 9 * torch.rand(len(x), 1)), edges), expected)
    assert any("rows scaled to length 5" in note for note in result.notes)


@pytest.mark.parametrize("length", [-1, "nan", 1e9])
def test_an_impossible_length_is_refused(length):
    with pytest.raises(InputError, match=r"data\.row_length"):
        fedtd_fast.run(**SMALL | {"data.row_length": length})
