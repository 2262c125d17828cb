"""Torch modules. A name maps to a dataclass of the model's settings."""

from fedtd_fast.registry import Registry

GRAPH_MODELS = Registry("graph model", __name__, {"gcn": "graph_net:Gcn", "gat": "graph_net:Gat", "sage": "graph_net:Sage"})
