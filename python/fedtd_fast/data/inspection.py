"""What a dataset holds and how it would be dealt, as JSON values. Shares are in 0 to 1."""

from typing import Any

import numpy as np
import scipy.sparse

from fedtd_fast.data.client_graphs import UNLABELLED, GraphFederation, Role
from fedtd_fast.data.client_samples import SampleFederation
from fedtd_fast.data.graph_sets import GraphSet
from fedtd_fast.data.sources import Graph, Samples, numbered


def describe_data(whole: Graph | Samples) -> dict[str, Any]:
    """`homophily` is the share of edges between labelled nodes whose ends have one label."""
    if isinstance(whole, GraphSet):
        labels = whole.labels
        facts: dict[str, Any] = {
            "graphs": len(labels),
            "nodes": whole.adjacency.shape[0],
            "largest_graph": int(np.diff(whole.member_ptr).max()),
            "isolated": int((np.diff(whole.adjacency.indptr) == 0).sum()),
            "edges": whole.adjacency.nnz // 2,
            "features": whole.features.shape[1],
        }
    elif isinstance(whole, Graph):
        labels = whole.labels
        source, target = (labels[end] for end in whole.adjacency.nonzero())
        labelled = (source != UNLABELLED) & (target != UNLABELLED)
        facts = {
            "nodes": len(labels),
            "edges": whole.adjacency.nnz // 2,
            "features": whole.features.shape[1],
            "unlabelled": int((labels == UNLABELLED).sum()),
            "isolated": int((np.diff(whole.adjacency.indptr) == 0).sum()),
            "homophily": float((source == target)[labelled].mean()) if labelled.any() else None,
        }
    else:
        labels = np.concatenate([whole.train.labels, whole.test.labels])
        facts = {
            "samples": len(labels),
            "training_samples": len(whole.train.labels),
            "test_samples": len(whole.test.labels),
            "features": whole.train.inputs[0].size,
            "shape": list(whole.train.inputs.shape[1:]),
        }
    return facts | {
        "classes": whole.classes,
        "class_names": list(whole.class_names or numbered(whole.classes)),
        "class_counts": np.bincount(labels[labels != UNLABELLED], minlength=whole.classes).tolist(),
        "named_clients": len(whole.group_names),
        "dropped": list(whole.dropped),
        "notes": list(whole.notes),
    }


def describe_clients(federation: GraphFederation | SampleFederation) -> list[dict[str, Any]]:
    """`skew` is the total variation distance between a client's classes and those of all clients together."""
    clients = federation.clients
    sizes, labels = np.diff(clients.ptr.numpy()), clients.labels.numpy()
    owner, labelled = np.repeat(np.arange(len(sizes)), sizes), labels != UNLABELLED
    columns: dict[str, Any] = {"client": range(len(sizes)), "name": federation.client_names or [None] * len(sizes)}
    columns["size"] = sizes.tolist()
    if isinstance(federation, GraphFederation):
        graphs = federation.clients
        if graphs.member_ptr is not None:
            columns["nodes"] = graphs.graph.ptr.diff().tolist()
        columns["edges"] = (np.diff(graphs.graph.offsets.numpy()[graphs.graph.ptr.numpy()]) // 2).tolist()
        roles = {"train": Role.TRAIN, "validation": Role.VALIDATION, "test": Role.CLEAN_TEST | Role.ATTACK_TEST}
        for name, role in roles.items():
            columns[name] = np.bincount(owner[graphs.has_role(role).numpy()], minlength=len(sizes)).tolist()

    # Sparse, since clients times classes can far outnumber the items.
    entries = np.ones(labelled.sum()), (owner[labelled], labels[labelled])
    counts = scipy.sparse.csr_array(entries, shape=(len(sizes), federation.classes))
    held, totals = np.diff(counts.indptr), counts.sum(axis=1)
    rows = np.repeat(np.arange(len(sizes)), held)
    excess = counts.data / totals[rows] - (counts.sum(axis=0) / totals.sum())[counts.indices]
    columns["classes"] = held.tolist()
    for name, values in {
        "largest_class": counts.argmax(axis=1),
        "largest_share": counts.max(axis=1).toarray().ravel() / totals.clip(1),
        "skew": np.bincount(rows, excess.clip(0), len(sizes)),
    }.items():
        columns[name] = [value if any_label else None for value, any_label in zip(values.tolist(), held, strict=True)]
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def lost_in_dealing(whole: Graph | Samples, federation: GraphFederation | SampleFederation) -> list[str]:
    """Counted against the whole dataset, which copies under `partition.overlap` would hide."""
    if not isinstance(whole, Graph) or not isinstance(federation, GraphFederation):
        return []
    clients, chosen, lost = federation.clients, federation.settings, []
    items = "graphs" if isinstance(whole, GraphSet) else "nodes"
    if not chosen["partition.overlap"] and not chosen["partition.one_hop"]:
        total, edges = len(whole.labels), whole.adjacency.nnz // 2
        if left_out := total - len(clients.labels):
            cause = "data.largest_component" if chosen.get("data.largest_component") else "the partition"
            lost.append(f"{left_out:,} of the {total:,} {items} go to no client ({cause}).")
        if items == "nodes" and (cut := edges - len(clients.graph.neighbors) // 2):
            lost.append(f"{cut:,} of the {edges:,} edges are cut, since no client holds both of their ends.")
    if idle := int(((clients.roles == Role.UNUSED) & (clients.labels != UNLABELLED)).sum()):
        cause = "the given split" if chosen["data.split"] == "given" else "the shares of the split"
        lost.append(f"{idle:,} labelled {items} are left over by {cause}, so their labels are unused.")
    return lost
