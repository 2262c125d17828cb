"""Attackers who share one trained network form a group. This gives each group its data and runs its training."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fedtd_fast import cache, memory, seeds, threads
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs
from fedtd_fast.ops import ragged

# A group trains on its first members, until they hold this many labelled nodes.
ENOUGH_NODES = 4096
# A larger graph is cut down to some of the victims and of the other nodes, each with the nodes around it.
MAX_NODES = 4096
SEEDS, HOPS = 128, 3
TRAINING_CODE = ("attacks/generators", "models/graph_net.py", "ops", "data/client_graphs.py", "seeds.py")

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class AttackerGroup:
    """`graph` is what the group trains on, and `nodes` the number of each of its nodes among all attackers' nodes."""

    graph: ClientGraphs
    nodes: Tensor
    seed: int

    def find(self, nodes: Tensor) -> Tensor:
        """The numbers in `graph` of those of `nodes` that it holds."""
        return torch.isin(self.nodes, nodes).nonzero().flatten()

    def trained(
        self, name: str, inputs: Mapping[str, Any], train: Callable[[], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """`train()`, or its cached result. `inputs` is all that it depends on besides the group's graph and seed."""
        graph = self.graph
        structure = (graph.graph.offsets, graph.graph.neighbors, graph.labels, graph.roles)
        data = cache.digest(*structure, *vars(graph.features).values())
        described = {**inputs, "data": data, "seed": self.seed, "device": graph.device.type}
        weights = cache.cached(name, described, torch.enable_grad()(train), code=TRAINING_CODE)
        # A fresh copy is aligned the same way whether it was read or computed, and BLAS then gives the same bits.
        return {key: weight.to(graph.device, copy=True) for key, weight in weights.items()}


def form_groups(
    attackers: ClientGraphs, ids: Tensor, group_of: Tensor, victims: Tensor, seed: int
) -> list[AttackerGroup]:
    """`ids` holds the attackers' client numbers, and `group_of` the group of each."""
    known = (attackers.labels != UNLABELLED) | (attackers.graph.degrees() > 0)
    sizes = ragged.count(attackers.labels != UNLABELLED, attackers.ptr)
    groups = []
    for number in range(int(group_of.max()) + 1):
        members = (group_of == number).nonzero().flatten()
        members = members[ragged.ptr_of(sizes[members])[:-1] < ENOUGH_NODES]
        key = seeds.key(seed, "crew", int(ids[members[0]]))
        nodes = ragged.gather(attackers.ptr, members)[0]
        nodes = nodes[known[nodes]]
        if len(nodes) > MAX_NODES:
            nodes = nodes[_snowball(attackers.subgraph(nodes), torch.isin(nodes, victims), key)]
        groups.append(AttackerGroup(attackers.subgraph(nodes), nodes, key))
    return groups


def _snowball(graph: ClientGraphs, is_victim: Tensor, seed: int) -> Tensor:
    """The `MAX_NODES` nearest to some random victims and other nodes. Nodes drawn alone would lose most of their edges,
    and a trigger trained on those would be too faint."""
    order = torch.randperm(len(is_victim), generator=seeds.torch_rng(seed, "sample")).to(graph.device)
    share = min(SEEDS, MAX_NODES // 4)
    reached = torch.zeros_like(is_victim).index_fill_(0, order[is_victim[order]][:share], True)
    reached[order[: share // 4]] = True
    hops, (source, sink) = (~reached).long(), graph.graph.edge_index()
    for _ in range(HOPS):
        reached[sink[reached[source]]] = True
        hops += ~reached
    return order[hops[order].argsort(stable=True)][:MAX_NODES].sort().values


def side_by_side(work: Callable[[T], R], jobs: Sequence[T], bytes_each: int = 1) -> list[R]:
    """Gives each job one thread, so that its result does not depend on how many the run has."""
    workers = min(torch.get_num_threads(), len(jobs), memory.budget() // bytes_each)
    with threads.limited_to(1):
        if workers <= 1:
            return cache.shared_out(work, jobs)
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return list(pool.map(work, jobs))
