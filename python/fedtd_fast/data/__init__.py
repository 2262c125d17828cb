"""Readers, partitions, and the batches of clients."""

from fedtd_fast.registry import Registry

DATASETS = Registry(
    "dataset",
    __name__,
    {
        "synthetic": "synthetic:Synthetic",
        "cora": "readers.planetoid:Cora",
        "citeseer": "readers.planetoid:CiteSeer",
        "pubmed": "readers.planetoid:PubMed",
        "cs": "readers.gnn_benchmark:CS",
        "physics": "readers.gnn_benchmark:Physics",
        "photo": "readers.gnn_benchmark:Photo",
        "actor": "readers.actor:Actor",
        "mutag": "readers.tu:Mutag",
        "proteins": "readers.tu:Proteins",
        "nci1": "readers.tu:Nci1",
        "aids": "readers.tu:Aids",
        "imdb-binary": "readers.tu:ImdbBinary",
        "mnist": "readers.mnist:Mnist",
        "fashion-mnist": "readers.mnist:FashionMnist",
        "emnist": "readers.mnist:Emnist",
        "femnist": "readers.femnist:Femnist",
        "cifar10": "readers.cifar:Cifar10",
        "cifar100": "readers.cifar:Cifar100",
        "cinic10": "readers.cinic:Cinic10",
        "loan": "readers.loan:Loan",
    },
)

TEXT_ENDINGS = tuple(ending + packed for ending in (".csv", ".tsv", ".txt", ".tab", ".data") for packed in ("", ".gz"))
TABLE_ENDINGS = (*TEXT_ENDINGS, ".parquet", ".parq", ".pq", ".xlsx", ".xlsm")
IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_GRAPH_FILES = {
    ".npz": "array_graphs:NpzGraph",
    ".mat": "array_graphs:MatGraph",
    **dict.fromkeys((".pt", ".pth"), "saved_data:SavedData"),
    **dict.fromkeys((".graphml", ".graphml.gz"), "networkx_graphs:GraphMl"),
    **dict.fromkeys((".gml", ".gml.gz"), "networkx_graphs:Gml"),
    **dict.fromkeys((".gexf", ".gexf.gz"), "networkx_graphs:Gexf"),
}
GRAPH_ENDINGS = tuple(_GRAPH_FILES)
# The reader of a dataset that is given as a path, by a file's ending or by what `own.folders` finds in a folder.
FORMATS = Registry(
    "file format",
    f"{__name__}.own",
    {
        **_GRAPH_FILES,
        **dict.fromkeys((".content", ".cites", "linqs"), "text_graphs:Linqs"),
        **dict.fromkeys(TABLE_ENDINGS, "samples:PlainTable"),
        "tables": "node_tables:NodeTables",
        "geom-gcn": "text_graphs:GeomGcn",
        "ogb": "text_graphs:Ogb",
        "tu": "tu:TuFolder",
        "images": "images:ImageFolder",
    },
)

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
