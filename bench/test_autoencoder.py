"""G²uardFL's autoencoder for one round: gradients written out in NumPy, against autograd with a fused Adam."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedtd_fast.defenses.parts.autoencoder import Autoencoder

PHASES = ((100, 0.0), (150, 0.1))


@pytest.mark.parametrize("clients", [10, 100])
def test_fit(race, clients):
    rng = np.random.default_rng(0)
    features, edges = rng.normal(size=(clients, 150)), np.triu(rng.random((clients, clients)), 1)
    edges += edges.T + np.eye(clients)

    def fresh():
        net = Autoencoder(features, edges, 3, np.random.default_rng(1))
        net.centres[:] = net.embed()[:3]
        return net

    def ours():
        net = fresh()
        for epochs, weight in PHASES:
            net.fit(epochs, 0.01, weight)
        return torch.from_numpy(net.embed())

    def by_autograd():
        net, target = fresh(), torch.tensor(edges, dtype=torch.float32)
        first, second, centres = parameters = [torch.tensor(part).requires_grad_() for part in net.parameters]
        mixing, inputs = torch.tensor(net._mixing), torch.tensor(net._inputs)
        for epochs, weight in PHASES:
            optimizer = torch.optim.Adam(parameters, 0.01, fused=True)
            for _ in range(epochs):
                embedding = mixing @ (inputs @ first).relu() @ second
                loss = functional.binary_cross_entropy_with_logits(embedding @ embedding.T, target)
                if weight:
                    kernel = 1 / (1 + (embedding[:, None] - centres).square().sum(2))
                    loss = loss - weight * (kernel.amax(1) / kernel.sum(1)).log().sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return (mixing @ (inputs @ first).relu() @ second).detach()

    def check(own, theirs):
        assert (own - theirs).norm() < 0.2 * theirs.norm()

    race(ours, {"autograd": by_autograd}, check=check, goal=3)
