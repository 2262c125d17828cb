from types import SimpleNamespace

import pytest

from fedtd_fast.cli import main


@pytest.fixture
def fedtd(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, from an empty folder. The first argument is split at spaces."""
    monkeypatch.chdir(tmp_path)

    def call(line, *arguments):
        with pytest.raises(SystemExit) as exited:
            main([*line.split(), *map(str, arguments)])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exited.value.code, out=out, err=err)

    return call
