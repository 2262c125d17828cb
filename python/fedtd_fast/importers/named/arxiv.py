"""The citation graph ogbn-arxiv, from the Open Graph Benchmark (Hu et al., 2020)."""

from dataclasses import replace

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Graph, GraphSource
from fedtd_fast.importers import folders
from fedtd_fast.importers.graphs.ogb import Ogb
from fedtd_fast.importers.named import locations

URL = "https://snap.stanford.edu/ogb/data/nodeproppred"
# OGB's own loader makes the first.
FOLDERS = ("ogbn_arxiv", "ogbn-arxiv", "OGB/ogbn_arxiv", "OGB/arxiv", "arxiv")


class Arxiv(GraphSource):
    def read(self, config: Config) -> Graph:
        found = locations.find(config, *(f"{folder}/raw" for folder in FOLDERS), "arxiv.zip")
        path = found or locations.fetch(config, "OGB", "arxiv.zip", URL)
        return replace(Ogb(split=self.split or "random").read_folder(folders.path_of(path)), notes=())
