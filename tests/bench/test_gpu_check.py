"""What the GPU check does on any machine: it names missing packages, and loses no result."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from bench.gpu import check, packages, physics
from bench.gpu.report import Command, Report
from fedtd_fast.config import Config
from fedtd_fast.importers.federate import read_graph

# A timing whose check fails, and then a test that never ends.
STAGE = """
import os, pathlib, time
from bench import ratios
ratios.TURN_SECONDS = 0.001

def test_wrong(race):
    race(lambda: 1, {"peer": lambda: 2}, check=lambda ours, theirs: ours == theirs)

def test_endless():
    pathlib.Path(__file__).with_name("pid").write_text(str(os.getpid()))
    time.sleep(600)
"""
RUN_STAGE = """
import pathlib, sys
from bench.gpu import check, report
words = [*check.PYTEST, "-p", "bench.conftest", sys.argv[2]]
report.Report(pathlib.Path(sys.argv[1]), 600, check.ROOT).run(report.Command("rounds", words))
"""


def python(name, code):
    return Command(name, [sys.executable, "-c", code])


def test_a_stage_that_is_killed_keeps_its_timings_and_failures(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    file, stage, pid = tmp_path / "report.txt", tmp_path / "test_stage.py", tmp_path / "pid"
    stage.write_text(STAGE)
    with subprocess.Popen([sys.executable, "-c", RUN_STAGE, file, stage], cwd=check.ROOT) as runner:
        while runner.poll() is None and not (pid.exists() and pid.read_text() and "differs" in file.read_text()):
            time.sleep(0.05)
        runner.kill()
        os.kill(int(pid.read_text()), signal.SIGKILL)
    written = file.read_text()
    assert "times faster than peer" in written and "our result differs from that of peer" in written
    assert "==== rounds:" not in written


def test_a_command_out_of_time_keeps_its_output_and_the_next_one_runs(tmp_path):
    file = tmp_path / "report.txt"
    file.write_text("an earlier stage\n")
    report = Report(file, 1, tmp_path)
    assert not report.run(Command("slow", ["sh", "-c", "echo $((6 * 7)) ms; sleep 600"]))
    report.seconds = 600
    assert report.run(python("quick", "print(7 * 8, 'ms')"))
    assert not report.run(Command("absent", [str(tmp_path / "no-such-tool")]))
    assert {"an earlier stage", "42 ms", "==== slow: OUT OF TIME", "56 ms"} <= set(file.read_text().splitlines())
    assert not report.all_passed and "NOT INSTALLED" in report.summary()


def test_missing_packages_are_all_named_with_what_they_lack(tmp_path, monkeypatch, capsys):
    (tmp_path / "half_there.py").write_text("import its_absent_core")
    monkeypatch.syspath_prepend(tmp_path)
    assert packages.check(["numpy", "scikit-learn"]) == 0
    assert packages.check(["not-there", "numpy", "half-there"]) == 1
    printed = capsys.readouterr().out
    assert "its_absent_core" in printed and "x86_64 not-there half-there\n" in printed
    assert {"pydantic", "torch", "scikit-network"} <= set(packages.dependencies())


def test_every_dependency_is_imported_by_its_modules_name():
    assert packages.faults([*packages.dependencies(), *packages.FOR_TESTS]) == {}


def test_the_build_is_used_again_until_a_source_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "ROOT", tmp_path)
    monkeypatch.setattr(check, "BUILD", tmp_path)
    source, report = tmp_path / "CMakeLists.txt", Report(tmp_path / "report.txt", 600, tmp_path)
    for text, builds in (("one", 1), ("one", 1), ("two", 2)):
        source.write_text(text)
        assert check.build(report, [python("build", "")]) and len(report.verdicts) == builds
    assert not check.build(report, [python("build", "raise SystemExit(1)")])


def test_the_stand_in_for_physics_has_its_long_columns_and_rows():
    present = read_graph(Config.from_options({"dataset": physics.like_physics()})).features != 0
    columns, rows = np.sort(present.sum(0))[::-1], present.sum(1)
    assert columns[[0, 99, 999]] == pytest.approx([10_464, 2_072, 212], rel=0.15)
    assert [rows.mean(), *np.quantile(rows, [0.5, 0.99])] == pytest.approx([33, 27, 118], rel=0.15)
