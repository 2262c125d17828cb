"""Labels a graph's nodes, or a set's graphs, with a saved model."""

import dataclasses
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse
import torch

from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import UNLABELLED
from fedtd_fast.data.graph_sets import GraphSet
from fedtd_fast.data.sources import Graph
from fedtd_fast.engine.describe import GRAPH_PREPARATION
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import read_graph, reader_of
from fedtd_fast.importers.labels import same_value
from fedtd_fast.importers.tables import folded
from fedtd_fast.models import model_file, own, saved
from fedtd_fast.models.model_file import Description
from fedtd_fast.ops import ragged

LABELLED = {"graph": "nodes", "whole-graph": "whole graphs"}
BUDGET = "defense.certify_edges"
FEATURE_SETTINGS = ("featureless", "fill_gaps", "node_attributes")


@dataclass(frozen=True)
class Predictions:
    """A value per node or graph, in the dataset's order. `confidence` is the softmax at the label, in percent.

    `probabilities` has a column per class, in the order of `class_names`. `certified` is None unless asked for.
    """

    ids: list[str]
    labels: list[str]
    confidence: list[float]
    notes: list[str]
    class_names: list[str] = field(default_factory=list)
    probabilities: np.ndarray = field(default_factory=lambda: np.empty((0, 0)), compare=False)
    certified: list[bool] | None = None


def label_graph(path: str | os.PathLike[str], config: Config, *, certify: bool = False) -> Predictions:
    """`config` gives the dataset, its settings and, for a model of the user's own, `model`."""
    state, description = model_file.read(path)
    if description.kind == "links":
        raise InputError(f"{path} is a model of links. Name a table of the pairs to score with --pairs.")
    if description.kind not in LABELLED:
        raise InputError(f"{path} is a model of {description.kind}s, not of graphs. Use it through `load_model`.")
    edges = config.set.get(BUDGET)
    if certify:
        config = dataclasses.replace(config, set={name: value for name, value in config.set.items() if name != BUDGET})
    model, graph = model_and_graph(state, description, config)
    if (kind := reader_of(config.dataset).kind) != description.kind:
        raise InputError(
            f"the model labels {LABELLED[description.kind]}, but these data are for labelling {LABELLED[kind]}."
        )
    batch = ragged.owners(torch.from_numpy(graph.member_ptr)) if isinstance(graph, GraphSet) else None
    features, unused = aligned(graph, description.feature_names)
    edge_index = np.stack(graph.adjacency.nonzero())
    probabilities = outputs_of(model, features, edge_index, batch).double().softmax(1)
    confidence, classes = probabilities.max(1)
    labels = [description.class_names[number] for number in classes.tolist()]
    notes = [*graph.notes, *graph.dropped, *unused, *description.caveats, *_agreement(graph, labels)]
    found = Predictions(
        graph.node_ids(), labels, (100 * confidence).tolist(), notes, description.class_names, probabilities.numpy()
    )
    if not certify:
        return found
    assert isinstance(model, saved.SavedGraphModel)
    return dataclasses.replace(found, certified=model.certified(features, edge_index, edges).tolist())


def model_and_graph(state: saved.State, description: Description, config: Config) -> tuple[saved.SavedModel, Graph]:
    if stray := [name for name in config.set if not name.startswith("data.") or name in GRAPH_PREPARATION]:
        raise InputError(f"{stray[0]} cannot be set here: the saved model decides all but how the data are read.")
    if config.model is not None and not own.is_own(config.model):
        raise InputError(f"--model names your own module, as file.py:name, but got {config.model!r}.")
    model = saved.restore(state, description, config.model)
    return model, read_graph(dataclasses.replace(config, set=_inherited(description, config.dataset) | config.set))


def outputs_of(model: saved.SavedModel, *inputs: Any) -> torch.Tensor:
    with torch.no_grad(), own.blamed("the model cannot run on this graph"):
        outputs: torch.Tensor = model(*inputs)
    if not outputs.isfinite().all():
        raise InputError("the model's output on this graph is not finite. Are its features in the units of training?")
    return outputs


def _inherited(description: Description, dataset: Any) -> dict[str, Any]:
    """The training run's settings. Another dataset takes only those that say what its features are."""
    taken = {entry.name for entry in dataclasses.fields(reader_of(dataset)) if entry.init}
    if dataset != description.dataset:
        taken = {name for name in taken if name.endswith(("_column", "_columns", "_array")) or name in FEATURE_SETTINGS}
    # What was a feature in training is one here, even if it happens to look like row numbers.
    values = description.data_settings | {"keep_columns": description.feature_names}
    return {f"data.{name}": value for name, value in values.items() if name in taken}


def aligned(graph: Graph, wanted: list[str]) -> tuple[scipy.sparse.csr_array, list[str]]:
    """The graph's features in the model's order, where both name them, and a note of those that it does not know."""
    names = list(graph.feature_names)
    if not names or not wanted or names == wanted:
        return graph.features, []
    places = {_key(name): at for at, name in enumerate(wanted)} | {name: at for at, name in enumerate(wanted)}
    found = {
        column: at for column, name in enumerate(names) if (at := places.get(name, places.get(_key(name)))) is not None
    }
    # A category that does not occur in this graph is a column of zeros.
    categorical = {folded(name).partition("=")[0] for name in names if "=" in name}
    missing = [wanted[at] for at in sorted(set(range(len(wanted))) - set(found.values()))]
    if missing := [name for name in missing if folded(name).partition("=")[0] not in categorical]:
        raise InputError(f"the graph lacks features that the model needs: {_some(missing)}. It has {_some(names)}.")
    moves = np.ones(len(found), np.float32), (np.fromiter(found, int), np.fromiter(found.values(), int))
    unused = [name for column, name in enumerate(names) if column not in found]
    note = [f"Features that the model does not know were left out: {_some(unused)}."] if unused else []
    return (graph.features @ scipy.sparse.csr_array(moves, shape=(len(names), len(wanted)))).sorted_indices(), note


def _key(feature: str) -> str:
    column, is_category, value = feature.partition("=")
    return folded(column) + is_category + folded(same_value(value))


def _agreement(graph: Graph, predicted: list[str]) -> list[str]:
    """Class numbers belong to one file, so names are compared."""
    if not len(known := np.flatnonzero(graph.labels != UNLABELLED).tolist()):
        return []
    whose, items = ("set's", "graphs") if isinstance(graph, GraphSet) else ("graph's", "nodes")
    keys = {name: same_value(name) for name in {*graph.class_names, *predicted}}
    alike = sum(keys[graph.class_names[graph.labels[node]]] == keys[predicted[node]] for node in known)
    return [
        f"The model agrees with {100 * alike / len(known):.1f}% of the {whose} own {len(known):,} labels. "
        f"That counts any {items} that it was trained on."
    ]


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
