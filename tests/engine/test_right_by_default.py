"""What a run must get right with no setting given."""

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Data

from fedtd_fast import Federation, InputError, memory, run
from fedtd_fast.defenses.base import Defense

RUN = {"clients": 4, "rounds": 2, "local_epochs": 2, "device": "cpu", "eval_every": 0}


def graph(nodes=240):
    """Features tell the three classes apart. Every fourth node is a test node."""
    rng, y = torch.Generator().manual_seed(0), torch.arange(nodes) % 3
    x = torch.rand(nodes, 12, generator=rng) + torch.eye(12)[y]
    test = torch.arange(nodes) % 4 == 0
    train = ~test & (torch.arange(nodes) % 8 != 1)
    return Data(x, torch.randint(nodes, (2, 3 * nodes), generator=rng), y=y, train_mask=train, test_mask=test)


class Normed(nn.Module):
    def __init__(self, features, classes, norm=nn.BatchNorm1d):
        super().__init__()
        self.first, self.norm, self.last = gnn.GCNConv(features, 8), norm(8), gnn.GCNConv(8, classes)

    def forward(self, x, edge_index):
        return self.last(self.norm(self.first(x, edge_index)).relu(), edge_index)


@pytest.mark.parametrize(
    "options",
    [
        {"defense": "fedtd"},
        {"defense": "fedtge", "defense.steps": 2},
        {"defense": "fggp"},
        {"defense": "fedgta"},
        {"defense": "fedavg", "model": Normed},
        {"defense": "fedavg", "attack": "own-features"},
        {"defense": "fedtd", "attack": "renyi", "attack.generator_steps": 3, "partition.one_hop": True},
    ],
    ids=str,
)
def test_the_features_of_test_nodes_do_not_reach_training(options):
    plain, changed = graph(), graph()
    changed.x[changed.test_mask] = 9 * changed.x[changed.test_mask].flip(1)
    models = [run(dataset=data, **RUN | {"attack": "none"} | options).model for data in (plain, changed)]
    torch.testing.assert_close(*models, atol=0, rtol=0)


def test_the_papers_protocol_keeps_test_nodes_and_counts_the_target_and_says_so():
    usual, paper = (
        run(dataset=graph(), attack="own-features", protocol=protocol, **RUN) for protocol in ("default", "paper")
    )
    assert [any("Test nodes stay" in note for note in result.notes) for result in (usual, paper)] == [False, True]
    assert paper.attack_success == paper.attack_success_with_target and paper.config["set"]["attack.count_target"]
    assert not usual.config["set"]["attack.count_target"]


def test_a_perfect_defense_shows_no_attack_success():
    """With no edges and a silent trigger, the model makes no mistake."""
    data = graph()
    data.edge_index = data.edge_index[:, :0]
    options = RUN | {"dataset": data, "attack": "own-features", "attack.volume": 0, "defense": "oracle", "rounds": 30}
    options |= {"model.layers": 1, "train.learning_rate": 0.1}
    usual, counting = run(**options), run(**options, set={"attack.count_target": True})
    assert (usual.attack_success, usual.failure_rate, usual.balanced) == (0, 100, (usual.accuracy + 100) / 2)
    assert counting.attack_success == pytest.approx(100 * (1 - usual.victims / counting.victims)) != 0


@pytest.mark.parametrize("defense", ["krum", "rfa", "median", "fedavg"])
def test_clients_with_nothing_to_train_on_are_left_out(defense):
    data, client = graph(600), torch.arange(600) // 60
    data.edge_index, data.client = data.edge_index[:, :0], client
    data.train_mask &= client >= 6
    options = {"partition": "natural", "clients": 10, "attack": "none", "rounds": 20, "local_epochs": 5}
    result = run(dataset=data, defense=defense, **RUN | options)
    assert result.accuracy > 90 and result.history[0]["clients"] == [6, 7, 8, 9]
    assert any(note.startswith("6 of 10 clients have no training data") for note in result.notes)


def test_fedavg_can_weigh_by_size():
    federation = Federation(
        dataset=graph(), partition="dirichlet", attack="none", defense="fedavg", set={"defense.by_size": True}, **RUN
    )
    start, record, sizes = federation.model, federation.step(), federation.task.label_counts().sum(1)
    shares = sizes / sizes.sum()
    assert record["weights"] == pytest.approx((100 * shares).tolist()) and len(sizes.unique()) > 1
    torch.testing.assert_close(federation.model, start + shares @ federation.updates.rows(torch.arange(4)))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": lambda features, classes: Normed(features, classes, gnn.LayerNorm)}, "other"),
        (
            {"dataset": Data(**{name: value for name, value in graph().items() if name != "x"}, num_nodes=240)},
            "degrees",
        ),
    ],
)
def test_a_run_gives_no_certificate_without_its_premises(options, reason):
    usual = RUN | {"dataset": graph(), "defense": "fedtd-guard", "attack.features": "fixed"}
    assert run(**usual).certified_failure_rate is not None
    result = run(**usual | options)
    assert result.certified_failure_rate is None and reason in result.undefined["certified_failure_rate"]


def test_a_model_past_the_budget_is_refused():
    x = torch.sparse_coo_tensor(
        torch.arange(60) * torch.tensor([[1], [1000]]), torch.ones(60), (60, 2**24), check_invariants=True
    )
    data = Data(x, torch.tensor([[0], [1]]), y=torch.arange(60) % 2)
    with pytest.raises(InputError, match=r"16,777,216 features .* memory_budget is 1,000"):
        run(dataset=data, memory_budget="1GB", attack="none", **RUN)


def test_an_allocation_that_nothing_foresaw_is_refused_too():
    class Greedy(Defense):
        def aggregate(self, round):
            torch.empty(2**50)

    with pytest.raises(InputError, match="ran out of memory"):
        run(dataset=graph(), attack="none", defense=Greedy, **RUN)
    with pytest.raises(RuntimeError, match="other"), memory.refusing_failed_allocations():
        raise RuntimeError("other")


def test_the_untrained_baseline_owes_nothing_to_what_the_guard_learned():
    options = {"data.nodes": 600, "attack": "none", "rounds": 3}
    guarded, plain = (run(defense=name, **options) for name in ("fedtd-guard", "fedavg"))
    assert guarded.untrained_accuracy == plain.untrained_accuracy
