import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedtd_fast.data.partitions.even import Iid, Natural, Noise
from fedtd_fast.data.partitions.louvain import Louvain, communities, deal_communities
from fedtd_fast.data.partitions.skewed import Classes, Dirichlet, Quantity
from fedtd_fast.errors import InputError

LABELS = np.arange(20_000) % 10
quick = settings(max_examples=60, deadline=None, derandomize=True)


def deal(partition, clients, labels=LABELS, seed=0, **known):
    return partition.deal(labels, clients, seed, item_bytes=1, **known)


def table(dealt, labels=LABELS):
    """Clients × classes."""
    return np.histogram2d(dealt.holders(), labels[dealt.items], (len(dealt.ptr) - 1, labels.max() + 1))[0]


@quick
@given(st.integers(1, 200), st.integers(0, 300), st.sampled_from([1e-6, 0.1, 100]), st.integers(0, 9))
def test_every_item_has_one_client_and_every_client_an_item(clients, spare, alpha, seed):
    labels = np.random.default_rng(seed).integers(5, size=clients + spare)
    for partition in (Iid(), Dirichlet(alpha=alpha), Quantity(alpha=alpha)):
        dealt = deal(partition, clients, labels, seed)
        assert sorted(dealt.items) == list(range(len(labels)))
        assert np.diff(dealt.ptr).min() >= getattr(partition, "min_size", len(labels) // clients) >= 1


@pytest.mark.parametrize("partition", [Iid, Classes, Dirichlet, Quantity])
def test_a_hundred_thousand_clients(partition):
    assert np.diff(deal(partition(), 100_000, np.arange(400_000) % 7).ptr).min() >= 1


@pytest.mark.parametrize("classes", [1, 3, 10])
def test_classes_are_cut_evenly_among_their_holders(classes):
    held = table(deal(Classes(classes=classes), 35))
    assert (held > 0).sum(1).tolist() == [classes] * 35
    assert held[np.arange(35), np.arange(35) % 10].all()
    assert all(np.ptp(column[column > 0]) <= 1 and column.sum() == 2000 for column in held.T)


def test_classes_that_nobody_holds_are_reported():
    dealt = deal(Classes(classes=1), 4)
    assert set(LABELS[dealt.items]) == {0, 1, 2, 3}
    assert "6 of the 10 classes" in dealt.notes[0]


def published_dirichlet(clients, alpha, rng):
    while True:
        held = np.zeros((clients, 10), int)
        for label in range(10):
            shares = rng.dirichlet([alpha] * clients) * (held.sum(1) < len(LABELS) / clients)
            cuts = (np.cumsum(shares / shares.sum()) * 2000).astype(int)[:-1]
            held[:, label] = np.diff([0, *cuts, 2000])
        if held.sum(1).min() >= 10:
            return held


@pytest.mark.parametrize("alpha", [0.1, 0.5])
def test_dirichlet_has_the_skew_of_the_published_procedure(alpha):
    def skew(tables):
        return np.mean([[(held.max(1) / held.sum(1)).mean(), held.sum(1).std()] for held in tables], 0)

    rng = np.random.default_rng(0)
    deals = [deal(Dirichlet(alpha=alpha), 50, seed=seed) for seed in range(20)]
    assert not any(dealt.notes for dealt in deals)
    expected = skew(published_dirichlet(50, alpha, rng) for _ in range(100))
    assert skew(map(table, deals)) == pytest.approx(expected, rel=0.08)


def test_dirichlet_tops_up_small_clients_and_stays_skewed():
    dealt = deal(Dirichlet(alpha=0.05), 1000)
    held = table(dealt)
    assert held.sum(1).min() == 10 and "moved" in dealt.notes[0]
    assert (held.max(1) / held.sum(1)).mean() > 0.75


def test_quantity_skews_sizes_and_not_labels():
    held = table(deal(Quantity(alpha=0.5, min_size=1), 1000))
    # A share of a symmetric Dirichlet has a deviation of about 1/√α times its mean.
    assert held.sum(1).std() / 19 == pytest.approx(2**0.5, rel=0.15)
    assert held[held.sum(1) > 100].sum(0) / held[held.sum(1) > 100].sum() == pytest.approx(0.1, abs=0.03)


def test_noise_rises_with_the_client():
    assert Noise(sigma=0.2).noise_levels(5) == pytest.approx([0, 0.05, 0.1, 0.15, 0.2])
    assert not Iid().noise_levels(5).any()


def test_natural_deals_whole_groups_evenly():
    groups = np.random.default_rng(0).integers(23, size=len(LABELS)) * 7
    pairs = np.unique([groups, deal(Natural(), 5, groups=groups).owner], axis=1)
    assert pairs.shape[1] == 23
    assert sorted(np.bincount(pairs[1])) == [4, 4, 5, 5, 5]


@pytest.mark.parametrize(
    ("partition", "clients", "known", "message"),
    [
        (Classes(classes=11), 5, {}, "the data have 10"),
        (Classes(classes=3), 10_000, {}, r"2,000 always works"),
        (Dirichlet(min_size=30), 1000, {}, "partition.min_size to 20 or less"),
        (Quantity(min_size=30), 1000, {}, "partition.min_size to 20 or less"),
        (Natural(), 5, {}, "needs writers or states"),
        (Natural(), 11, {"groups": LABELS}, "at most 10 clients"),
        (Louvain(slack=20), 1000, {}, "below the 20 nodes"),
        (Iid(overlap=0.5), 10_001, {}, "at most 10,000 clients"),
    ],
)
def test_a_partition_that_cannot_be_met_says_what_would_work(partition, clients, known, message):
    with pytest.raises(InputError, match=message):
        deal(partition, clients, **known)


def test_louvain_is_as_good_as_networkx_and_is_cached(monkeypatch):
    graph = nx.planted_partition_graph(8, 40, 0.2, 0.02, seed=0)
    adjacency = nx.to_scipy_sparse_array(graph, range(320))
    found = communities(adjacency, 1.0, 0)
    ours = nx.community.modularity(graph, [set(np.flatnonzero(found == number)) for number in set(found)])
    assert ours > nx.community.modularity(graph, nx.community.louvain_communities(graph, seed=0)) - 0.02
    monkeypatch.delattr("sknetwork.clustering.Louvain")
    assert np.array_equal(communities(adjacency, 1.0, 0), found)


def test_communities_are_dealt_as_worked_by_hand():
    # 10 nodes per client and a slack of 2: pieces of 8, 8, 6, 5 and 3, and no client past 12. The 5 passes over two.
    owner = deal_communities(np.repeat([0, 1, 2], [19, 6, 5]), clients=3, slack=2)
    assert owner.tolist() == [0] * 8 + [1] * 8 + [0] * 3 + [2] * 6 + [2] * 5
    # Pieces of 8, 8, 8 and 6: the last fits nowhere, so it fills each client up to the mean.
    assert deal_communities(np.zeros(30, int), clients=3, slack=2)[24:].tolist() == [0, 0, 1, 1, 2, 2]


@quick
@given(st.lists(st.integers(0, 90), min_size=1, max_size=30).filter(sum), st.floats(0, 1))
def test_no_louvain_client_is_empty_or_past_its_slack(sizes, share):
    total = sum(sizes)
    clients = max(1, int(share**3 * total))
    slack = min(40, total // (4 * clients))
    loads = np.bincount(deal_communities(np.repeat(np.arange(len(sizes)), sizes), clients, slack), minlength=clients)
    assert len(loads) == clients
    assert total // clients + max(1, slack) >= loads.max() >= loads.min() >= 1
