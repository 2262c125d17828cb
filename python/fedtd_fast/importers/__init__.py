"""Everything that reads a dataset: named ones, and users' files and objects. `federate` is the way in."""

from fedtd_fast.registry import Registry

DATASETS = Registry(
    "dataset",
    __name__,
    {
        "synthetic": "named.synthetic:Synthetic",
        "cora": "named.planetoid:Cora",
        "citeseer": "named.planetoid:CiteSeer",
        "pubmed": "named.planetoid:PubMed",
        "cs": "named.gnn_benchmark:CS",
        "physics": "named.gnn_benchmark:Physics",
        "photo": "named.gnn_benchmark:Photo",
        "actor": "named.actor:Actor",
        "ogbn-arxiv": "named.arxiv:Arxiv",
        "mutag": "named.tu:Mutag",
        "proteins": "named.tu:Proteins",
        "nci1": "named.tu:Nci1",
        "aids": "named.tu:Aids",
        "imdb-binary": "named.tu:ImdbBinary",
        "mnist": "named.mnist:Mnist",
        "fashion-mnist": "named.mnist:FashionMnist",
        "emnist": "named.mnist:Emnist",
        "femnist": "named.femnist:Femnist",
        "cifar10": "named.cifar:Cifar10",
        "cifar100": "named.cifar:Cifar100",
        "cinic10": "named.cinic:Cinic10",
        "loan": "named.loan:Loan",
    },
)

TEXT_ENDINGS = tuple(ending + packed for ending in (".csv", ".tsv", ".txt", ".tab", ".data") for packed in ("", ".gz"))
TABLE_ENDINGS = (*TEXT_ENDINGS, ".parquet", ".parq", ".pq", ".xlsx", ".xlsm")
IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_GRAPH_FILES = {
    ".npz": "graphs.array_graphs:NpzGraph",
    ".mat": "graphs.array_graphs:MatGraph",
    **dict.fromkeys((".pt", ".pth"), "graphs.saved_data:SavedData"),
    **dict.fromkeys((".graphml", ".graphml.gz"), "graphs.networkx_graphs:GraphMl"),
    **dict.fromkeys((".gml", ".gml.gz"), "graphs.networkx_graphs:Gml"),
    **dict.fromkeys((".gexf", ".gexf.gz"), "graphs.networkx_graphs:Gexf"),
}
GRAPH_ENDINGS = tuple(_GRAPH_FILES)
# The reader of a dataset that is given as a path, by a file's ending or by what `folders` finds in a folder.
FORMATS = Registry(
    "file format",
    __name__,
    {
        **_GRAPH_FILES,
        **dict.fromkeys((".content", ".cites", "linqs"), "graphs.text_graphs:Linqs"),
        **dict.fromkeys(TABLE_ENDINGS, "samples.plain_table:PlainTable"),
        "tables": "graphs.node_tables:NodeTables",
        "geom-gcn": "graphs.text_graphs:GeomGcn",
        "ogb": "graphs.ogb:Ogb",
        "ogb-graphs": "graphs.ogb:OgbGraphs",
        "pt-clients": "graphs.saved_data:SavedClients",
        "pt-graphs": "graphs.saved_data:SavedGraphs",
        "npz-images": "samples.sample_arrays:ImageArrays",
        "npz-rows": "samples.sample_arrays:RowArrays",
        "tu": "graphs.tu:TuFolder",
        "images": "samples.images:ImageFolder",
    },
)
