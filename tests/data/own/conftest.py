import pytest

from fedtd_fast.config import Config
from fedtd_fast.importers.federate import read_whole


@pytest.fixture
def read():
    """The whole dataset. Keywords are `data.*` settings."""
    return lambda dataset, **values: read_whole(Config.from_options({"dataset": dataset, "data": values}))
