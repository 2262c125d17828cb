"""The warning about the features' scale, and its remedy."""

import pytest
import torch
from torch_geometric.data import Data

import fedtd_fast


def run(scale, defense="fedavg", **settings):
    labels = torch.arange(200) % 4
    graph = Data(scale * torch.eye(4)[labels], torch.stack([torch.arange(100), torch.arange(100) + 4]), y=labels)
    result = fedtd_fast.run(dataset=graph, attack="none", defense=defense, clients=2, rounds=10, **settings)
    return result.accuracy, [text for text in result.warnings if "to learn well" in text]


@pytest.mark.parametrize("defense", ["fedavg", "fedtd"])
@pytest.mark.parametrize(("scale", "words"), [(1e-4, "too small"), (1e4, "too large")])
def test_a_run_names_a_bad_scale_and_a_remedy_that_works(defense, scale, words):
    (warning,) = run(scale, defense)[1]
    assert words in warning and "data.row_length=3" in warning
    assert run(scale, defense, **{"data.row_length": 3}) == (100, [])


@pytest.mark.parametrize("scale", [0, 0.25, 16])
def test_usual_scales_pass_in_silence(scale):
    assert run(scale)[1] == []
