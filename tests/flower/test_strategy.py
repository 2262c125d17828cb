"""The strategy against plain Flower clients, well behaved and not."""

import io
import json
import math

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedtd_fast import InputError
from fedtd_fast.defenses.base import Defense
from fedtd_fast.flower import DefenseStrategy, arrays, roster
from fedtd_fast.ops.objectives import LabelPrior


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen, self.norm, self.out = nn.Linear(4, 5).requires_grad_(False), nn.BatchNorm1d(5), nn.Linear(5, 3)
        self.layer_norm = nn.LayerNorm(5)

    def forward(self, x, edge_index):
        return self.out(self.layer_norm(self.norm(self.frozen(x))))


def strategy_for(defense="fedtd", clients=3, **options):
    return DefenseStrategy(defense, Net(), clients=clients, classes=3, **{"features": 4, "seed": 0} | options)


def shifting(step, spoil=None, size=10, report=None, **metrics):
    """A client that adds `step` to all of the model's state, and then lets `spoil` at its reply."""

    def app(message):
        state = message.content["arrays"].to_torch_state_dict()
        content = RecordDict()
        content["arrays"] = ArrayRecord({name: value + step for name, value in state.items()})
        content["report"] = ArrayRecord(report or {"estimate": torch.ones(32), "homophily": torch.tensor(0.5)})
        content["metrics"] = MetricRecord({"num-examples": size, **metrics})
        if spoil:
            spoil(content)
        return Message(content, reply_to=message)

    return app


def moved(result, name="out.bias"):
    """By how much an array differs from the initial model's, if that is the same throughout."""
    change = result.arrays.to_torch_state_dict()[name] - Net().state_dict()[name]
    assert change.max() - change.min() < 1e-5
    return pytest.approx(float(change.max()), abs=1e-5)


def put(record, name, value):
    def spoil(content):
        content[record][name] = Array(value) if isinstance(value, torch.Tensor) else value

    return spoil


def raw(data):
    """Bytes under the labels of a good `out.bias`."""
    return Array("float32", (3,), "numpy.ndarray", data)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def header(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


BAD_REPLIES = [
    (lambda message: None, "did not reply"),
    (lambda message: Message(Error(0, "out of memory"), reply_to=message), "out of memory"),
    (lambda content: content.pop("arrays"), "no model"),
    (lambda content: content.update(arrays=ConfigRecord()), "no model"),
    (lambda content: content["arrays"].pop("out.bias"), "lacks 'out.bias'"),
    (put("arrays", "extra", torch.ones(1)), "unknown array, 'extra'"),
    (put("arrays", "out.weight", torch.ones(5, 3)), "shape (5, 3)"),
    (put("arrays", "out.bias", torch.ones(3).double()), "float64"),
    (put("arrays", "out.bias", torch.tensor([0, math.nan, 0])), "not finite"),
    (put("arrays", "norm.running_mean", torch.full((5,), math.inf)), "not finite"),
    (put("arrays", "norm.running_var", -torch.ones(5)), "negative variance"),
    (put("arrays", "norm.num_batches_tracked", torch.tensor(1.0)), "not int64"),
    (put("arrays", "out.bias", raw(header((2**50,)))), "shape (1125899906842624,)"),
    (put("arrays", "out.bias", raw(header((3,)) + bytes(11))), "as many bytes"),
    (put("arrays", "out.bias", raw(npy(np.array([{}, {}, {}])))), "type object"),
    (put("arrays", "out.bias", raw(b"")), "not a NumPy array"),
    (lambda content: content.pop("report"), "no report"),
    (lambda content: content["report"].pop("homophily"), "lacks 'homophily'"),
    (put("report", "estimate", torch.ones(31)), "shape (31,)"),
    (put("report", "homophily", torch.tensor(math.nan)), "not finite"),
    (lambda content: content.pop("metrics"), "num-examples"),
    *((put("metrics", "num-examples", size), "num-examples") for size in (-1, 10**18, 2.5, math.nan, [1])),
]


@pytest.mark.parametrize(("bad", "cause"), BAD_REPLIES)
def test_a_bad_reply_is_left_out_and_logged(grid, caplog, bad, cause):
    app = bad if cause in ("did not reply", "out of memory") else shifting(100, bad)
    strategy = strategy_for()
    result = strategy.start(grid({5: app, 6: shifting(1), 7: shifting(3)}), num_rounds=1)
    (outcome,) = strategy.outcomes
    assert outcome.weights == {6: 0.5, 7: 0.5} and list(outcome.left_out) == [5] and cause in outcome.left_out[5]
    assert f"left out node 5: {outcome.left_out[5]}" in caplog.text
    assert moved(result) == 2
    assert dict(result.train_metrics_clientapp[1]) == {"judged": 2, "left-out": 1}


def test_a_round_with_no_usable_reply_keeps_the_model(grid):
    def fails_at_first(message):
        return shifting(math.nan if message.content["config"]["server-round"] == 1 else 1)(message)

    for rounds in (1, 2):
        assert moved(strategy_for(clients=1).start(grid({5: fails_at_first}), num_rounds=rounds)) == rounds - 1


def test_an_aggregate_that_overflows_keeps_the_model(grid):
    strategy = strategy_for("rlr", clients=1, attackers=0, settings={"server_rate": 10})
    result = strategy.start(grid({5: shifting(0, put("arrays", "out.bias", torch.full((3,), 3e38)))}), num_rounds=1)
    assert moved(result) == 0 and "overflowed" in strategy.outcomes[0].left_out[5]


def test_strangers_and_second_replies_do_not_count(grid):
    strategy, nodes = strategy_for("fedavg", clients=2), grid({5: None, 6: None})
    first, second = strategy.configure_train(1, ArrayRecord(Net().state_dict()), ConfigRecord(), nodes)
    stranger = Message(first.content, dst_node_id=99, message_type="train")
    strategy.aggregate_train(1, map(shifting(1), [first, first, second, stranger]))
    assert strategy.outcomes[0].judged == [6] and "more than once" in strategy.outcomes[0].left_out[5]


def test_counters_and_frozen_weights_stay_and_statistics_follow_the_verdict(grid):
    strategy = strategy_for("krum", clients=5, attackers=1)
    apps = {node: shifting(step) for node, step in zip(range(5, 10), (1, 2, 3, 5, 100), strict=True)}
    result = strategy.start(grid(apps), num_rounds=1)
    assert strategy.outcomes[0].accepted == {5: False, 6: True, 7: False, 8: False, 9: False}
    assert moved(result) == 2 and moved(result, "norm.running_var") == 2
    assert moved(result, "norm.num_batches_tracked") == 0 and moved(result, "frozen.weight") == 0
    torch.testing.assert_close(strategy.module.state_dict(), result.arrays.to_torch_state_dict())


def test_a_node_keeps_its_number_and_history_while_others_come_and_go(grid, caplog):
    nodes = grid({50: shifting(1), 60: shifting(2), 70: shifting(3)})

    def churn(round, _):
        if round == 1:
            del nodes.apps[50]
            nodes.apps |= {10: shifting(4), 20: shifting(5)}
        if round == 2:
            nodes.apps[50] = shifting(1)
            del nodes.apps[60]

    strategy = strategy_for("foolsgold", max_clients=4)
    strategy.start(nodes, num_rounds=3, evaluate_fn=churn)
    assert strategy.client_numbers == {50: 0, 60: 1, 70: 2, 10: 3}
    assert [outcome.judged for outcome in strategy.outcomes] == [[50, 60, 70], [60, 70, 10], [50, 70, 10]]
    assert strategy.defense.state["history"].mean(1).tolist() == pytest.approx([2, 4, 9, 8], abs=1e-4)
    assert caplog.text.count("Node 20 takes no part") == 1


def test_only_the_first_round_waits_for_everyone(grid, monkeypatch):
    nodes, late = grid({9: shifting(1)}), [8, 7]
    monkeypatch.setattr(roster.time, "sleep", lambda _: nodes.apps.update({late.pop(): shifting(1)}))
    strategy = strategy_for()
    strategy.start(nodes, num_rounds=2, evaluate_fn=lambda round, _: nodes.apps.pop(8) and None if round == 1 else None)
    assert [outcome.judged for outcome in strategy.outcomes] == [[7, 8, 9], [7, 9]]


def test_a_report_that_grows_with_the_graph_has_a_limit(grid):
    strategy = strategy_for("fedtge", max_examples=50)
    apps = {nodes: shifting(1, report={"energies": torch.ones(nodes)}) for nodes in (20, 50, 51)}
    strategy.start(grid(apps), num_rounds=1)
    assert strategy.outcomes[0].judged == [20, 50] and "at most (50,)" in strategy.outcomes[0].left_out[51]


def test_metrics_are_averaged_by_size_over_those_who_sent_them(grid):
    apps = {5: shifting(1, size=1, loss=8), 6: shifting(1, size=3, loss=4.0, f1=0.5), 7: shifting(1, loss=math.nan)}
    apps[8] = shifting(1, size=-1, loss=100)
    result = strategy_for("median", clients=4, evaluate_every=2).start(grid(apps), num_rounds=2)
    assert {round: dict(values) for round, values in result.evaluate_metrics_clientapp.items()} == {
        2: {"loss": 5, "f1": 0.5}
    }


def test_what_a_defense_logs_is_in_the_rounds_outcome(grid):
    class Counts(Defense):
        def aggregate(self, round):
            self.log("seen", round.number * len(round.clients))
            return super().aggregate(round)

    strategy = strategy_for(Counts, clients=2)
    strategy.start(grid({1: shifting(1), 2: shifting(2)}), num_rounds=2)
    assert [outcome.logged for outcome in strategy.outcomes] == [{"seen": 2}, {"seen": 4}]


def test_an_objective_that_no_client_would_apply_is_refused():
    class Balanced(Defense):
        def objective(self):
            return LabelPrior()

    with pytest.raises(InputError, match=r"applies Balanced\.objective"):
        strategy_for(Balanced, features=None)


def test_clients_do_not_learn_the_seed_of_the_servers_noise(grid):
    strategy = strategy_for("flame", clients=1, features=None, seed=None)
    (message,) = strategy.configure_train(1, ArrayRecord(Net().state_dict()), ConfigRecord(), grid({5: None}))
    assert json.loads(message.content["config"]["fedtd-fast"])["seed"] != strategy.defense.setup.seed


@pytest.mark.parametrize(
    ("defense", "options", "cause"),
    [
        ("fltrust", {}, "fltrust needs root data"),
        ("composed", {"settings": {"amplifier": "root-update"}}, "root data"),
        ("flshield", {}, "validators"),
        ("deepsight", {}, "random inputs"),
        ("oracle", {}, "who attacks"),
        ("krum", {}, "give attackers="),
        ("krum", {"attackers": 1}, "at least 5 clients"),
        ("fedtd", {"features": None}, "give features="),
        ("fedtd", {"features": 9}, "9 features"),
        ("fedtd", {"settings": {"tua": 1}}, "defense.tau"),
        ("fedtd", {"clients": 0}, "clients"),
        ("fedtd", {"max_clients": 2}, "less than clients"),
        ("fedtd", {"participaton": 1}, "participation"),
        ("flam", {}, "flame"),
    ],
)
def test_what_cannot_work_is_refused_at_once(defense, options, cause):
    with pytest.raises(InputError, match=cause):
        strategy_for(defense, **options)


@pytest.mark.parametrize(
    ("module", "cause"), [(Net().double(), "float32"), (nn.LazyLinear(3), "lazy"), (Net, "Module")]
)
def test_an_unfit_model_is_refused(module, cause):
    with pytest.raises(InputError, match=cause):
        DefenseStrategy("median", module, clients=3, classes=3)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.booleans(), st.integers(0, 151), st.binary(max_size=3), st.integers(0, 3))
@pytest.mark.filterwarnings("ignore")
def test_damaged_bytes_are_refused_or_read_as_numpy_reads_them(fortran, start, inserted, removed):
    data = npy(np.arange(6, dtype=np.float32).reshape((2, 3), order="F" if fortran else "C"))
    damaged = data[:start] + inserted + data[start + removed :]
    try:
        read = arrays.read({"a": raw(damaged)}, {"a": arrays.Expected(np.dtype("float32"), (2, 3))}, "model")
    except InputError:
        assert damaged != data
    else:
        np.testing.assert_array_equal(read["a"], np.load(io.BytesIO(damaged)))
