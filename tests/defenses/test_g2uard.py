import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist
from sklearn.metrics.pairwise import cosine_similarity
from torch.nn import functional

from fedtd_fast import memory
from fedtd_fast.defenses import g2uard
from fedtd_fast.defenses.parts import profiles
from fedtd_fast.defenses.parts.autoencoder import Autoencoder, Clustering
from fedtd_fast.defenses.parts.vectors import Vectors
from fedtd_fast.errors import InputError
from fedtd_fast.models.layout import Entry, Layout


def ten_statistics(row):
    plain = [np.linalg.norm(row), row.mean(), row.std(), row.sum(), (row > row.mean()).sum(), row.min(), row.max()]
    return [*plain, *np.quantile(row, [0.5, 0.05, 0.95])]


@pytest.mark.parametrize("sort", [True, False])
def test_profiles_are_numpys_statistics_whole_and_by_layer(scattered, sort):
    model, updates, previous = scattered(1, 50, 1)[0], scattered(3, 50, 2), scattered(3, 50, 3)
    layout, layers = Layout((Entry("a", (6, 7), 0), Entry("b", (8,), 42)), 6), [slice(0, 42), slice(42, 50)]
    ours = profiles.profiles(
        *(torch.from_numpy(part).float() for part in (model, updates, previous)), layout, sort=sort
    )
    for row, update, last in zip(ours, updates, previous, strict=True):
        expected = [value for part in layers for value in ten_statistics((update - last)[part])]
        for part in (slice(None), *layers):
            cosines = cosine_similarity([(model + update)[part], update[part]], [model[part], last[part]])
            expected += [*ten_statistics((model + update)[part]), *ten_statistics(update[part]), *cosines.diagonal()]
        np.testing.assert_allclose(np.sort(row), np.sort(expected), atol=1e-5)


def test_edges_are_the_mean_of_four_stretched_similarities(scattered):
    updates = scattered(6, 40)
    models, peers, expected = 3 * scattered(1, 40, 1) + updates, ~np.eye(6, dtype=bool), np.zeros((6, 6))
    for rows in (models, updates):
        norms = np.linalg.norm(rows, axis=1)
        for values, sign in (((cosine_similarity(rows) + 1) / 2, 1), (np.abs(norms[:, None] - norms), -1)):
            stretched = sign * 1e6 ** values[peers]
            expected[peers] += (stretched - stretched.min()) / np.ptp(stretched) / 4
    ours = g2uard.similarity_graph(*(Vectors.of(torch.from_numpy(rows)) for rows in (models, updates)))
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("clustering_weight", [0, 0.1])
def test_the_autoencoder_trains_as_under_autograd_and_torchs_adam(clustering_weight):
    rng = np.random.default_rng(0)
    features, edges = rng.normal(size=(9, 20)), np.triu(rng.random((9, 9)), 1)
    edges += edges.T + np.eye(9)
    ours = Autoencoder(features, edges, 3, rng)
    ours.centres[:] = ours.embed()[:3]
    first, second, centres = parameters = [torch.tensor(part).double().requires_grad_() for part in ours.parameters]
    optimizer, scale = torch.optim.Adam(parameters, 0.01), np.diag(edges.sum(1) ** -0.5)
    mixing, features, edges = (torch.from_numpy(part) for part in (scale @ edges @ scale, features, edges))
    for step in range(11):
        embedding = mixing @ (mixing @ features @ first).relu() @ second
        soft = functional.normalize(1 / (1 + (embedding[:, None] - centres).square().sum(2)), p=1)
        if step < 10:
            divergence = functional.kl_div(soft.log(), torch.eye(3).double()[soft.argmax(1)], reduction="sum")
            loss = functional.binary_cross_entropy((embedding @ embedding.T).sigmoid(), edges)
            optimizer.zero_grad()
            (loss + clustering_weight * divergence).backward()
            optimizer.step()
    ours.fit(10, 0.01, clustering_weight)
    found = ours.assign()
    np.testing.assert_allclose(found.embedding, embedding.detach(), atol=1e-4)
    np.testing.assert_allclose(found.probabilities, soft.detach().amax(1), atol=1e-4)
    np.testing.assert_allclose(found.distances, torch.cdist(embedding, centres).detach().amin(1), atol=1e-4)


def test_the_step_and_the_reputations_in_a_case_worked_by_hand(serve, monkeypatch):
    """Cluster 0 is trusted and cluster 2 suspect. Client 4 is too far from its centre, and client 3 too ill reputed."""
    labels, distances = np.array([0, 0, 0, 0, 0, 1, 2]), np.array([1, 1, 1 + np.log(2), 1, 9, 1, 1])
    found = Clustering(labels, distances, np.full(7, 0.8), np.zeros((7, 2)))
    monkeypatch.setattr(g2uard.G2uard, "_cluster", lambda *_: found)
    server, reputation = serve("g2uard", (7, 9), population=8), np.array([0.2, 0.2, 0.2, 0.1, 0.2, 0.0, -0.4, 0.5])
    server.model = torch.zeros(9)
    server.defense._start(server.model)
    server.defense.state["reputation"] = torch.tensor(reputation)
    verdict = server(np.eye(7, 9) * np.array([4, 2, 2, 1, 1, 2, 3])[:, None])

    # The median norm is 2, so every update used has length 2, and the suspect's is then shrunk to 1.2.
    repulsion = 0.01 * (1 + 0.4 / 1.0) * np.log(1 + 2)
    assert verdict.accepted.tolist() == [True, True, True, False, False, False, False]
    expected = (1 + repulsion) * np.array([0.8, 0.8, 0.4, 0, 0, 0, 0, 0, 0]) - repulsion * 1.2 * np.eye(9)[6]
    np.testing.assert_allclose(server.step, expected, atol=1e-6)
    gains = np.array([0.016, 0.016, 0.008, 0, 0, 0, -0.04, 0])
    np.testing.assert_allclose(server.defense.state["reputation"], np.tanh(reputation + gains))

    # The running median is now (2 + 8) / 2, and the shortest accepted update caps the step.
    server(np.eye(7, 9) * np.array([8, 8, 0.5, 8, 8, 8, 8])[:, None])
    assert server.defense.state["median_norms"][0] == 5 and np.linalg.norm(server.step) == pytest.approx(0.5)


def test_history_is_smoothed_by_client_id(serve, scattered):
    smoothed, plain = (serve("g2uard", (4, 12), population=6, smoothing=share) for share in (0.2, 0))
    for server in (smoothed, plain):
        server(scattered(4, 12), [0, 2, 3, 5])
    before = {name: values.clone() for name, values in smoothed.defense.state.items()}
    plain.model, ids = smoothed.model, [1, 2, 4, 5]
    for server in (smoothed, plain):
        server(scattered(4, 12, 1), ids)
    for name, seen in (("features", ids), ("edges", (ids, ids[::-1]))):
        expected = 0.2 * before[name][seen] + 0.8 * plain.defense.state[name][seen]
        torch.testing.assert_close(smoothed.defense.state[name][seen], expected)
        assert torch.equal(smoothed.defense.state[name][[0, 3]], before[name][[0, 3]])


def test_a_distinct_minority_is_rejected(serve, scattered):
    server = serve("g2uard", (10, 200))
    for seed in range(3):
        verdict = server(np.vstack([0.3 - scattered(3, 200, seed), scattered(7, 200, seed)]))
        assert not verdict.accepted[:3].any() and verdict.accepted.any()


def test_a_sample_places_clients_as_the_whole_graph_does():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 3)) @ rng.normal(size=(3, 20))
    edges = np.exp(-cdist(features, features) / 5)
    whole, sampled = (Autoencoder(features, part, 2, np.random.default_rng(1)) for part in (edges, edges[:, :150]))
    for autoencoder in (whole, sampled):
        autoencoder.fit(30, 0.01)
    for nodes in (slice(150), slice(150, None)):
        assert np.corrcoef(pdist(whole.embed()[nodes]), pdist(sampled.embed()[nodes]))[0, 1] > 0.95


def test_a_sample_rejects_the_same_minority_and_is_named(serve, scattered):
    exact, sampled = (serve("g2uard", (120, 60), population=130, sample=size) for size in (120, 40))
    assert not exact.defense.result_notes and "defense.sample=120 is exact" in sampled.defense.result_notes[0]
    updates = np.vstack([0.3 - scattered(30, 60), scattered(90, 60)])
    theirs, ours = (server(updates, np.arange(10, 130)) for server in (exact, sampled))
    assert not theirs.accepted[:30].any() and not ours.accepted[:30].any()
    assert (ours.accepted == theirs.accepted).double().mean() > 0.85
    assert cosine_similarity([exact.step], [sampled.step]) > 0.99
    assert torch.equal(ours.features[:, 3], theirs.features[:, 3]) and torch.equal(ours.weights > 0, ours.accepted)


def test_history_that_does_not_fit_is_refused_before_training(serve):
    with memory.limited_to(10**6), pytest.raises(InputError, match="last updates"):
        serve("g2uard", (10, 1000), population=1000)
