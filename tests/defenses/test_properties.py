"""What every defense in the registry must do. A new one is covered as soon as it has a name."""

import dataclasses
import functools

import pytest
import torch

from fedtd_fast import memory, threads
from fedtd_fast.attacks.base import GraphAttack
from fedtd_fast.config import Config
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.defenses.base import Needs, Round
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.engine import selection
from fedtd_fast.engine.federation import Federation
from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.updates import DenseUpdates, RowSparseUpdates

FEATURES, ROUNDS = 12, 3
TINY = {"clients": 9, "malicious": 0.25, "rounds": ROUNDS, "local_epochs": 1, "eval_every": 0, "device": "cpu"}
TINY |= {"data.nodes": 270, "data.classes": 3, "data.features": FEATURES, "data.words": 4}
LARGER = {"bulyan": {"clients": 15, "malicious": 0.2}}
# Why the order of the rows may matter.
ORDERED = {"fedtge": "with a single cluster it keeps clients at random"}
SERVER_ONLY = Needs.HISTORY | Needs.ATTACKER_COUNT


def variants(name):
    has_variants = "variant" in {field.name for field in dataclasses.fields(DEFENSES.load(name))}
    return [name, f"{name}/study"] if has_variants else [name]


CASES = [case for name in DEFENSES.names() for case in variants(name)]


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def settings(case, quick_settings):
    name, _, variant = case.partition("/")
    return quick_settings.get(name, {}) | ({"variant": variant} if variant else {})


@pytest.fixture(scope="module")
def options(case, settings):
    name = case.partition("/")[0]
    return TINY | LARGER.get(name, {}) | {"defense": name, "set": {"defense": settings}}


@pytest.fixture(scope="module")
def trial(options):
    return Trial(options)


class Trial:
    """A real federation's set-up and reports, with updates of the test's choosing."""

    def __init__(self, options):
        federation = Federation(Config.from_options(options | {"attack": "none"}))
        self._defense, self.model = federation.defense, federation.model
        self.clients = torch.arange(self._defense.setup.clients)
        self.uploads = [federation.clients.train(number + 1, self.model, self.clients) for number in range(ROUNDS)]
        self.sparse = [self._sparse_updates(number) for number in range(ROUNDS)]
        self.dense = [updates.columns(0, len(self.model)) for updates in self.sparse]

    def _sparse_updates(self, seed):
        count, width, rng = len(self.clients), 4, torch.Generator().manual_seed(seed)
        own = torch.rand(count, FEATURES, generator=rng) < 0.4
        lengths = 0.02 + 0.05 * torch.rand(count, 1, generator=rng)
        tail = lengths * (0.5 + torch.randn(count, len(self.model) - FEATURES * width, generator=rng))
        shared, values = (0.05 * torch.randn(rows, width, generator=rng) for rows in (FEATURES, int(own.sum())))
        ptr, row_ids = ragged.ptr_of(own.sum(1)), own.nonzero()[:, 1].int()
        return RowSparseUpdates(shared, torch.ones(count), ptr, row_ids, values, tail)

    def defense(self):
        fresh = Chain([dataclasses.replace(self._defense)])
        fresh.prepare(self._defense.setup)
        return fresh

    def round(self, index, model, rows=None):
        """The round in which the clients `rows` take part, in that order."""
        rows, upload = self.clients if rows is None else rows, self.uploads[index]
        reports = {name: values[rows] for name, values in upload.reports.items()}
        return Round(index + 1, model, DenseUpdates(self.dense[index][rows]), rows, upload.sizes[rows], reports)

    def play(self, change=lambda round: round, rows=lambda index: None):
        defense, verdicts = self.defense(), []
        for index in range(ROUNDS):
            model = verdicts[-1].model if verdicts else self.model
            verdicts.append(defense.aggregate(change(self.round(index, model, rows(index)))))
        return verdicts

    @functools.cached_property
    def usual(self):
        return self.play()


def assert_agree(verdicts, others, *, exactly=False, rows=slice(None)):
    tolerance = {"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-3, "atol": 1e-5}
    for verdict, other in zip(verdicts, others, strict=True):
        torch.testing.assert_close(verdict.model, other.model, **tolerance)
        for part in ("weights", "accepted", "features") if exactly else ("weights", "accepted"):
            ours, theirs = getattr(verdict, part), getattr(other, part)
            torch.testing.assert_close(ours, None if theirs is None else theirs[rows], **tolerance)


def with_updates(change):
    return lambda round: dataclasses.replace(round, updates=DenseUpdates(change(round.updates.matrix).contiguous()))


def identical(round):
    reports = {name: values[:1].expand_as(values).contiguous() for name, values in round.reports.items()}
    return dataclasses.replace(with_updates(lambda rows: rows[:1].expand_as(rows))(round), reports=reports)


def zeros(round):
    reports = {name: torch.zeros_like(values) for name, values in round.reports.items()}
    return dataclasses.replace(with_updates(torch.zeros_like)(round), reports=reports)


SITUATIONS = {
    "identical updates": {"change": identical},
    "zero updates and reports": {"change": zeros},
    "zero model": {"change": lambda round: dataclasses.replace(zeros(round), model=torch.zeros_like(round.model))},
    "zero sizes": {"change": lambda round: dataclasses.replace(round, sizes=torch.zeros_like(round.sizes))},
    "one zero update": {"change": with_updates(lambda rows: torch.cat([0 * rows[:1], rows[1:]]))},
    "one huge update": {"change": with_updates(lambda rows: torch.cat([1e25 * rows[:1], rows[1:]]))},
    "one participant": {"rows": lambda index: torch.tensor([index % 2])},
    "opposite pair": {
        "rows": lambda _: torch.tensor([2, 5]),
        "change": with_updates(lambda u: torch.cat([u[:1], -u[:1]])),
    },
    "changing participants": {"rows": lambda index: torch.arange(index, 9, 1 + index % 2)},
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_the_verdict_is_finite_and_well_formed(trial, situation):
    arguments = SITUATIONS[situation]
    for index, verdict in enumerate(trial.play(**arguments)):
        count = len(arguments["rows"](index) if "rows" in arguments else trial.clients)
        assert verdict.model.shape == trial.model.shape and verdict.model.isfinite().all()
        if verdict.weights is not None:
            assert verdict.weights.shape == (count,) and verdict.weights.isfinite().all() and verdict.weights.min() >= 0
        if verdict.accepted is not None:
            assert verdict.accepted.shape == (count,) and verdict.accepted.dtype == torch.bool
            assert verdict.weights is None or not verdict.weights[~verdict.accepted].any()
        if verdict.features is not None:
            assert verdict.features.dim() == 2 and len(verdict.features) == count
            assert not verdict.features.isnan().any()


def test_the_round_is_left_as_it_came(trial):
    defense, seen = trial.defense(), []
    for index in range(ROUNDS):
        round = trial.round(index, trial.model.clone())
        inputs = [round.model, round.updates.matrix, round.clients, round.sizes, *round.reports.values()]
        seen += [(values, values.clone()) for values in inputs]
        defense.aggregate(round)
    assert all(torch.equal(values, copy) for values, copy in seen)


def test_sparse_updates_give_the_same_verdicts(trial):
    assert_agree(
        trial.play(lambda round: dataclasses.replace(round, updates=trial.sparse[round.number - 1])), trial.usual
    )


def test_the_smallest_budget_that_is_not_refused_gives_the_same_verdicts(trial):
    usual = trial.usual
    for budget in (2**power for power in range(11, 28)):
        with memory.limited_to(budget):
            try:
                verdicts = trial.play()
            except InputError as error:
                assert "memory_budget" in str(error)
                continue
        return assert_agree(verdicts, usual)
    pytest.fail("no budget was enough")


def test_state_is_all_that_a_defense_remembers(trial):
    state, verdicts = None, []
    for index in range(ROUNDS):
        defense = trial.defense()
        defense.state = defense.state if state is None else state
        verdicts.append(defense.aggregate(trial.round(index, verdicts[-1].model if verdicts else trial.model)))
        state = {name: values.clone() for name, values in defense.state.items()}
    assert_agree(verdicts, trial.usual, exactly=True)


def test_the_order_of_the_rows_does_not_matter(case, trial):
    if case in ORDERED:
        pytest.skip(ORDERED[case])
    orders = [torch.randperm(len(trial.clients), generator=torch.Generator().manual_seed(i)) for i in range(ROUNDS)]
    for verdict, usual, order in zip(trial.play(rows=orders.__getitem__), trial.usual, orders, strict=True):
        assert_agree([verdict], [usual], rows=order)


def test_two_threads_give_the_same_bits(case, settings, trial, serve, scattered):
    """A defense that needs no clients also gets rounds so wide, and so tall, that torch splits its work."""
    name, verdicts = case.partition("/")[0], {1: [], 2: []}
    shapes = [(5, 70_001), (261, 301)] if DEFENSES.load(name).needs in SERVER_ONLY else []
    for count, played in verdicts.items():
        with threads.limited_to(count):
            played.append(trial.defense().aggregate(trial.round(0, trial.model)))
            for shape in shapes:
                server = serve(name, shape, assumed=shape[0] // 6, **settings)
                rounds = ROUNDS if Needs.HISTORY in server.defense.needs else 1
                played += [server(scattered(*shape, seed)) for seed in range(rounds)]
    assert_agree(*verdicts.values(), exactly=True)


@dataclasses.dataclass
class Harmless(GraphAttack):
    def poison(self, round, model):
        return self.setup.clients

    def trigger(self, clients, victims, model):
        return clients


def test_only_the_oracle_can_tell_who_attacks(case, options, monkeypatch):
    """Two federations differ in nothing but which clients are called attackers."""
    config, outcomes = Config.from_options(options | {"attack": Harmless}), []
    drawn = selection.draw_attackers(config.clients, config.malicious, config.seed)
    for attackers in (drawn, drawn.roll(1)):
        monkeypatch.setattr(selection, "draw_attackers", lambda *_, attackers=attackers: attackers)
        federation = Federation(config)
        records = [federation.step() for _ in range(ROUNDS)]
        assert federation.result().attackers == attackers.nonzero().flatten().tolist()
        outcomes.append((federation.model.tolist(), [(record["weights"], record["rejected"]) for record in records]))
    is_oracle = case == "oracle"
    assert (outcomes[0] != outcomes[1]) == is_oracle
    assert (federation.defense.setup.true_attackers is not None) == is_oracle
    assert (Needs.TRUE_ATTACKERS in federation.defense.needs) == is_oracle
