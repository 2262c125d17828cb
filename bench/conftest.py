"""The `race` fixture, the table of ratios, and `--check-ratios`."""

import functools
import os
import statistics
from collections import defaultdict
from pathlib import Path

import pytest

from bench import ratios
from bench.ratios import Peer

SAVED = pytest.StashKey[dict]()
MEASURED = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--check-ratios", type=Path, metavar="PATH", help="fail if a ratio is below that of a saved run")


def pytest_configure(config):
    path = config.getoption("--check-ratios", None)
    config.stash[MEASURED], config.stash[SAVED] = {}, ratios.saved_ratios(path) if path else {}
    if path and not config.stash[SAVED]:
        raise pytest.UsageError(f"{path} holds no saved ratios: run `make bench` on the unchanged code first.")


@pytest.fixture(scope="session")
def data_root():
    if not os.environ.get("FEDTD_DATA"):
        pytest.skip("FEDTD_DATA is not set")
    return Path(os.environ["FEDTD_DATA"])


@pytest.fixture
def race(benchmark, request, capsys):
    """`race(ours, {"igraph": call, "loop": Peer(call, scale=10)}, check=check, goal=2)`, once per test.

    `check(our_result, peers_result)` asserts on what the timed calls returned. Returns the ratios by peer.
    Times are printed before they are checked, so that neither a failed check nor a run that is stopped loses them.
    `whole_runs` are long enough for one turn to do, and pytest-benchmark's own timing is of the first.
    """

    def run(ours, peers, *, check=None, threads=1, goal=None, whole_runs=False):
        peers = {name: peer if isinstance(peer, Peer) else Peer(peer) for name, peer in peers.items()}
        assert all(peer.check or check for peer in peers.values()), "a benchmark must check the result that it times"
        saved = request.config.stash[SAVED].get(request.node.nodeid, {})
        suspects, turns = set(saved) & set(peers), range(1, 3) if whole_runs else ratios.TURNS
        first_call = [functools.partial(benchmark.pedantic, ours)] * whole_runs

        def call():
            return (first_call.pop() if first_call else ours)()

        for _ in range(ratios.ATTEMPTS):
            own, *timings = ratios.take_turns([Peer(call), *peers.values()], threads, turns=turns)
            measured = {
                name: ratios.compare(own, timing) | {"goal": peer.goal or goal, "groups": list(peer.groups)}
                for (name, peer), timing in zip(peers.items(), timings, strict=True)
            }
            with capsys.disabled():
                _print_times(request.node.name, measured)
            for (name, peer), timing in zip(peers.items(), timings, strict=True):
                verdict = (peer.check or check)(own.result, timing.result)
                assert verdict is None or verdict, f"our result differs from that of {name}"
            suspects = {name for name in suspects if ratios.has_regressed(measured[name], saved[name])}
            if not suspects:
                break
        request.config.stash[MEASURED][request.node.nodeid] = benchmark.extra_info["ratios"] = measured
        seconds = next(iter(measured.values()))["ours"]
        if not whole_runs:
            with ratios.all_threads(threads):
                benchmark.pedantic(ours, rounds=max(1, min(20, int(ratios.TURN_SECONDS / seconds))))
        if suspects:
            falls = (f"{name} {saved[name]['ratio']:.2f} -> {measured[name]['ratio']:.2f}" for name in sorted(suspects))
            pytest.fail(f"regressed against {', '.join(falls)}", pytrace=False)
        return {name: entry["ratio"] for name, entry in measured.items()}

    return run


def _print_times(test, measured):
    for name, entry in measured.items():
        ours, theirs = (f"{1000 * entry[side]:,.3f} ms" for side in ("ours", "theirs"))
        print(f"\n{test}, yet to be checked: {ours}, {entry['ratio']:,.2f} times faster than {name} ({theirs})")


def pytest_terminal_summary(terminalreporter, config):
    from rich.console import Console
    from rich.table import Column, Table

    if not config.stash[MEASURED]:
        return
    numbers = (Column(title, justify="right") for title in ("ours, ms", "peer, ms", "ratio", "saved"))
    table, groups = Table("benchmark", "peer", *numbers, "goal", box=None), defaultdict(list)
    for test, measured in config.stash[MEASURED].items():
        for name, entry in measured.items():
            saved, ratio, goal = config.stash[SAVED].get(test, {}).get(name), entry["ratio"], entry["goal"]
            table.add_row(
                test.rpartition("::")[2].removeprefix("test_"),
                name,
                *(f"{value:,.2f}" for value in (1000 * entry["ours"], 1000 * entry["theirs"], ratio)),
                f"{saved['ratio']:,.2f}" if saved else "-",
                f"{goal:g} {'met' if ratio >= goal else 'MISSED'}" if goal else "",
            )
            for group in entry["groups"]:
                groups[group].append(ratio)
    terminalreporter.section("times faster than each peer")
    console = Console(width=200, markup=False, color_system=None)
    with console.capture() as captured:
        console.print(table)
    terminalreporter.write(captured.get())
    for group, values in groups.items():
        terminalreporter.line(f"geometric mean of {len(values)}, {group}: {statistics.geometric_mean(values):,.2f}")
