"""Datasets in memory, their splits and partitions, and the batches of clients."""

from fedtd_fast.registry import Registry

PARTITIONS = Registry(
    "partition",
    __name__,
    {
        "iid": "partitions.even:Iid",
        "louvain": "partitions.louvain:Louvain",
        "metis": "partitions.metis:Metis",
        "dirichlet": "partitions.skewed:Dirichlet",
        "classes": "partitions.skewed:Classes",
        "quantity": "partitions.skewed:Quantity",
        "noise": "partitions.even:Noise",
        "natural": "partitions.even:Natural",
    },
)
