"""The benchmarks' machinery, on a clock that the tests move."""

import functools
import json
import random
from pathlib import Path

import pytest
import rich.table  # noqa: F401  (before pytester, which would unload only a part of rich)
import torch

from bench import ratios
from bench.ratios import Peer

pytest_plugins = ["pytester"]


class Machine:
    """Calls take made-up time. Other work slows the machine in spells of any length."""

    def __init__(self, seed, busy=0.0):
        self.now, self._random, self._busy, self._slowness = 0.0, random.Random(seed), busy, 1.0

    def work(self, seconds):
        if self._random.random() < 5 * seconds:
            self._slowness = self._random.uniform(1, 3) if self._random.random() < self._busy else 1.0
        self.now += seconds * self._slowness * self._random.uniform(1, 1 + self._busy / 5)

    def race(self, ours, theirs, scale=1.0):
        peers = [Peer(functools.partial(self.work, ours)), Peer(functools.partial(self.work, theirs), scale=scale)]
        return ratios.compare(*ratios.take_turns(peers, 1, lambda: self.now))


@pytest.fixture
def no_thread_pools(monkeypatch):
    monkeypatch.setattr(ratios, "all_threads", ratios.threads.limited_to)


def test_a_sampled_peer_is_charged_for_the_whole():
    assert Machine(0).race(0.01, 0.05, scale=10) == pytest.approx(
        {"ours": 0.01, "theirs": 0.5, "ratio": 50, "typical": 50}
    )


@pytest.mark.parametrize(("slowdown", "alarms"), [(0.5, range(1)), (1.0, range(1)), (2.0, range(45, 51))])
def test_on_a_noisy_machine_only_a_slowdown_raises_the_alarm(no_thread_pools, slowdown, alarms):
    raised = 0
    for machine in (Machine(seed, busy=0.3) for seed in range(50)):
        saved = machine.race(0.005, 0.05)
        raised += all(ratios.has_regressed(machine.race(0.005 * slowdown, 0.05), saved) for _ in range(ratios.ATTEMPTS))
    assert raised in alarms


def test_each_side_gets_its_threads():
    peers = [Peer(torch.get_num_threads), Peer(torch.get_num_threads, threads=1)]
    ticks = iter(range(1000))
    assert [timing.result for timing in ratios.take_turns(peers, 2, lambda: next(ticks))] == [2, 1]


def test_the_latest_saved_run_of_each_benchmark_counts(tmp_path):
    for name, day, values in (("b", 1, {"x": 1, "y": 2}), ("a", 2, {"x": 3})):
        entries = [{"fullname": test, "extra_info": {"ratios": value}} for test, value in values.items()]
        (tmp_path / f"{name}.json").write_text(json.dumps({"datetime": f"2026-01-0{day}", "benchmarks": entries}))
    assert ratios.saved_ratios(tmp_path) == {"x": 3, "y": 2}


def test_check_fails_on_a_slowdown_and_on_a_wrong_result(pytester, monkeypatch, no_thread_pools):
    machine, ours = Machine(0), {"seconds": 0.05, "answer": 1}
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # It would switch pytest-benchmark off.
    monkeypatch.setattr(ratios, "take_turns", functools.partial(ratios.take_turns, clock=lambda: machine.now))
    monkeypatch.setattr(ratios, "ours", lambda: machine.work(ours["seconds"]) or ours["answer"], raising=False)
    monkeypatch.setattr(ratios, "peer", lambda: machine.work(0.5) or 1, raising=False)
    pytester.makeconftest(Path(ratios.__file__).with_name("conftest.py").read_text())
    pytester.makepyfile(
        "from bench import ratios\n"
        "def test_it(race):\n"
        "    race(ratios.ours, {'peer': ratios.peer}, check=lambda a, b: a == b, goal=20)"
    )
    check = functools.partial(pytester.runpytest, "--check-ratios", ".benchmarks")

    assert check().ret == pytest.ExitCode.USAGE_ERROR
    pytester.runpytest("--benchmark-autosave").stdout.re_match_lines([r".*peer +50.00 +500.00 +10.00 +- +20 MISSED"])
    check().assert_outcomes(passed=1)
    ours["seconds"] = 0.07
    slowed = check()
    slowed.assert_outcomes(failed=1)
    slowed.stdout.fnmatch_lines(["regressed against peer 10.00 -> 7.14"])
    ours.update(seconds=0.05, answer=2)
    check().assert_outcomes(failed=1)
