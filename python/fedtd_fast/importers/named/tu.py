"""Sets of molecules, proteins and social networks from the TUDataset collection (Morris et al., 2020)."""

from dataclasses import dataclass, field
from typing import ClassVar

from fedtd_fast.config import Config
from fedtd_fast.data.graph_sets import GraphSet
from fedtd_fast.data.splits import Choice
from fedtd_fast.importers import folders
from fedtd_fast.importers.graphs.tu import TuFolder
from fedtd_fast.importers.named import locations
from fedtd_fast.settings import Index

URL = "https://www.chrsmrrs.com/graphkerneldatasets"


@dataclass
class PublishedTu(TuFolder):
    own = False
    name: ClassVar[str]

    split: Choice = field(default="random", kw_only=True)
    """These sets have no split of their own."""
    split_column: str = field(default=TuFolder.split_column, init=False)
    split_number: Index = field(default=0, init=False)

    def read(self, config: Config) -> GraphSet:
        places = (f"{parent}{self.name}{raw}" for parent in ("TU/", "") for raw in ("/raw", ""))
        if found := locations.find(config, *(f"{place}/{self.name}_A.txt" for place in places)):
            return self.read_folder(found.parent)
        return self.read_folder(folders.path_of(locations.fetch(config, "TU", f"{self.name}.zip", URL)))


class Mutag(PublishedTu):
    name = "MUTAG"


class Proteins(PublishedTu):
    name = "PROTEINS"


class Nci1(PublishedTu):
    name = "NCI1"


class Aids(PublishedTu):
    name = "AIDS"


class ImdbBinary(PublishedTu):
    name = "IMDB-BINARY"
