"""Whether a trigger only added to a graph, which is all that a certificate covers."""

import torch

from fedtd_fast.data.client_graphs import ClientGraphs, Role


def edges_gained(clean: ClientGraphs, triggered: ClientGraphs) -> int | None:
    """The most edges that an existing node gained, with each client's new nodes after its own.

    None if a node lost an edge or its features changed, or if the victims are others.
    """
    if len(clean) != len(triggered) or (triggered.ptr.diff() < clean.ptr.diff()).any():
        return None
    places = torch.arange(clean.graph.num_nodes, device=clean.device) + (triggered.ptr - clean.ptr)[clean.owners()]
    before, after = clean.features, triggered.features.take(places)
    old, new, nodes = places[clean.graph.edge_index()], triggered.graph.edge_index(), triggered.graph.num_nodes
    victims = (graphs.has_role(Role.ATTACK_TEST).nonzero().flatten() for graphs in (clean, triggered))
    if not (
        all(torch.equal(part, vars(after)[name]) for name, part in vars(before).items())
        and torch.isin(old[0] * nodes + old[1], new[0] * nodes + new[1]).all()
        and torch.equal(places[next(victims)], next(victims))
    ):
        return None
    return int((triggered.graph.degrees()[places] - clean.graph.degrees()).max())
