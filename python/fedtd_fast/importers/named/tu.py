"""Sets of molecules, proteins and social networks from the TUDataset collection (Morris et al., 2020)."""

import shutil
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import ClassVar

from fedtd_fast.config import Config
from fedtd_fast.data.graph_sets import GraphSet
from fedtd_fast.data.splits import Choice
from fedtd_fast.importers import formats
from fedtd_fast.importers.graphs.tu import PARTS, TuFolder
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
        path = locations.fetch(config, "TU", f"{self.name}.zip", URL)
        wanted = {f"{self.name}_{part}.txt" for part in PARTS}
        with tempfile.TemporaryDirectory() as scratch, formats.reading(path), zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if (name := PurePosixPath(entry.filename).name) in wanted:
                    formats.check_size(entry.file_size)
                    with archive.open(entry) as packed, Path(scratch, name).open("wb") as file:
                        shutil.copyfileobj(packed, file)
            return self.read_folder(Path(scratch))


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
