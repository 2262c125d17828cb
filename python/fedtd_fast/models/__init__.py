"""Torch modules. A name maps to a dataclass of the model's settings."""

from fedtd_fast.registry import Registry

GRAPH_MODELS = Registry(
    "graph model",
    __name__,
    {"gcn": "graph_net:Gcn", "gat": "graph_net:Gat", "gin": "graph_net:Gin", "sage": "graph_net:Sage"},
)
WHOLE_GRAPH_MODELS = Registry(
    "graph model", __name__, {name: f"pooling_nets:Pooling{name.title()}" for name in ("gcn", "gat", "sage", "gin")}
)
LINK_MODELS = Registry(
    "graph model", __name__, {name: f"link_nets:Link{name.title()}" for name in ("gcn", "gat", "sage", "gin")}
)
SAMPLE_MODELS = Registry(
    "image or table model",
    __name__,
    {
        "mlp": "sample_nets:Mlp",
        "cnn": "sample_nets:Cnn",
        "resnet18": "sample_nets:ResNet18",
        "resnet34": "sample_nets:ResNet34",
        "resnet50": "sample_nets:ResNet50",
    },
)
MODELS_BY_KIND = {
    "graph": GRAPH_MODELS,
    "whole-graph": WHOLE_GRAPH_MODELS,
    "links": LINK_MODELS,
    "image": SAMPLE_MODELS,
    "table": SAMPLE_MODELS,
}
