import shutil
from pathlib import Path

import pytest


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Works in a copy of files/, whose configs name their data and their code by relative paths."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "files", tmp_path / "files"))
