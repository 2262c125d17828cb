"""Small graph federations, and attacks prepared on them."""

import pytest
import torch

from fedtd_fast import settings
from fedtd_fast.attacks import ATTACKS
from fedtd_fast.attacks.base import AttackSetup
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.models.graph_net import Gcn, GraphNet
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs

CLASSES = 3
ROLES = [Role.TRAIN, Role.TRAIN, Role.VALIDATION, Role.TRAIN, Role.CLEAN_TEST | Role.ATTACK_TEST]


@pytest.fixture(scope="session")
def client_graphs():
    """Makes clients of the given sizes. Of every five nodes, three train, one validates and one tests."""

    def make(sizes=(50, 50, 100, 50), features=24, dense=False, seed=0):
        rng, ptr = torch.Generator().manual_seed(seed), ragged.ptr_of(torch.tensor(sizes))
        owner, count = ragged.owners(ptr), sum(sizes)
        labels = torch.randint(CLASSES, (count,), generator=rng)
        telling = torch.arange(features) % CLASSES == labels[:, None]
        noise = torch.rand(count, features, generator=rng)
        x = 1 + noise + telling if dense else (noise < 0.05 + 0.3 * telling) * (0.5 + noise)
        source = torch.arange(count).repeat(2)
        sink = ptr[owner[source]] + (torch.rand(2 * count, generator=rng) * ptr.diff()[owner[source]]).long()
        roles = torch.tensor(ROLES, dtype=torch.uint8)[torch.arange(count) % len(ROLES)]
        graph = Graphs.from_edge_index(torch.stack([source, sink]), count, ptr)
        return ClientGraphs(graph, Features.from_matrix(x), labels.int(), roles)

    return make


@pytest.fixture(scope="session")
def graph_attack():
    """Prepares a named attack on clients that still have their test nodes. Returns it and a model."""

    def prepare(name, clients, attackers=(0, 2), seed=0, module=None, **options):
        module = module or GraphNet(Gcn().network(clients.features.width, CLASSES), torch.Generator().manual_seed(0))
        layout = Layout.of(module, CLASSES)
        attack = settings.build(ATTACKS.load(name), {"generator_steps": 3} | options, "attack")
        attack.prepare(
            AttackSetup(clients.without_test(keep_nodes=True), torch.tensor(attackers), CLASSES, module, layout, seed)
        )
        return attack, layout.flatten(module)

    return prepare
