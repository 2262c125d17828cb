"""Time and peak memory against the number of clients, under FedTD and attack. Each size runs in a fresh process.

python -m bench.scaling [--rounds 100] [--largest 10000] [--plot scaling.svg]
"""

import argparse
import itertools
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

NODES_PER_CLIENT = 100
COLUMNS = {
    "clients": "{:,}",
    "nodes": "{:,}",
    "participation": "{:.0%}",
    "set-up, s": "{:.2f}",
    "round, ms": "{:,.1f}",
    "of which pairwise, ms": "{:,.2f}",
    "whole run, s": "{:.1f}",
    "peak memory, GB": "{:.2f}",
    "accuracy": "{:.1f}",
    "failure rate": "{:.1f}",
}


def measure(options):
    """With an empty cache, so that the set-up includes the partition and the triggers."""
    import fedtd_fast
    from fedtd_fast.defenses import fedtd

    pairwise, virtual_degrees = [], fedtd.unchecked_virtual_degrees

    def timed(*arguments, **keywords):
        started = time.perf_counter()
        degrees = virtual_degrees(*arguments, **keywords)
        pairwise.append(time.perf_counter() - started)
        return degrees

    with tempfile.TemporaryDirectory() as cache, mock.patch.object(fedtd, "unchecked_virtual_degrees", timed):
        os.environ["FEDTD_CACHE"] = cache
        fedtd_fast.run(rounds=1, **{"attack.generator_steps": 1, "data.nodes": 100}, partition=options["partition"])
        pairwise.clear()  # That run paid for the imports.
        started = time.perf_counter()
        result = fedtd_fast.run(**options)
        whole = time.perf_counter() - started
    assert result.engine == "native" and not result.non_finite and len(pairwise) == options["rounds"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    sizes = options["clients"], options["data.nodes"], options["participation"]
    times = result.setup_seconds, 1000 * result.seconds_per_round, 1000 * sum(pairwise) / len(pairwise), whole
    return dict(zip(COLUMNS, (*sizes, *times, peak / 1e9, result.accuracy, result.failure_rate), strict=True))


def apart(options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        row = pool.submit(measure, options).result()
    print_row(form.format(row[name]) for name, form in COLUMNS.items())
    return row


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def plot(rows, path):
    from matplotlib.figure import Figure

    def column(name):
        return [row[name] for row in rows]

    figure = Figure(figsize=(8, 3), layout="constrained")
    times, memory = figure.subplots(1, 2)
    times.loglog(column("clients"), column("round, ms"), "o-", label="whole round")
    times.loglog(column("clients"), column("of which pairwise, ms"), "s--", label="pairwise step")
    times.set(ylabel="milliseconds per round")
    times.legend(frameon=False)
    memory.semilogx(column("clients"), column("peak memory, GB"), "o-")
    memory.set(ylabel="peak memory, GB", ylim=(0, 1.1 * max(column("peak memory, GB"))))
    for axes in (times, memory):
        axes.set_xticks(column("clients"), [f"{count:,}" for count in column("clients")])
        axes.set_xlabel(f"clients, of {NODES_PER_CLIENT} nodes each")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--largest", type=int, default=10_000, choices=[100, 1000, 10_000, 100_000], help="clients")
    parser.add_argument("--partition", default="metis")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--plot", type=Path, help="an image file to draw")
    given = parser.parse_args()
    base = {"attack": "renyi", "defense": "fedtd", "device": "cpu", "eval_every": 0, "participation": 1.0}
    base |= {"rounds": given.rounds, "partition": given.partition, "threads": given.threads}

    print_row(COLUMNS)
    print_row(["--:"] * len(COLUMNS))
    counts = [10**power for power in range(1, len(str(given.largest)))]
    rows = [apart(base | {"clients": count, "data.nodes": NODES_PER_CLIENT * count}) for count in counts]
    apart(base | {"clients": 10 * given.largest, "data.nodes": NODES_PER_CLIENT * given.largest, "participation": 0.01})

    print("\nTen times the clients and nodes costs, apart from the pairwise step:")
    for small, large in itertools.pairwise(rows):
        rounds = [row["round, ms"] - row["of which pairwise, ms"] for row in (small, large)]
        runs = [row["whole run, s"] - given.rounds * row["of which pairwise, ms"] / 1000 for row in (small, large)]
        print(
            f"- to {large['clients']:,}: {rounds[1] / rounds[0]:.1f} times a round, {runs[1] / runs[0]:.1f} times a run"
        )
    if given.plot:
        plot(rows, given.plot)


if __name__ == "__main__":
    main()
