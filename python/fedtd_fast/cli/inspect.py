"""`fedtd inspect`."""

import json
from typing import Annotated, Any

import typer

from fedtd_fast.cli.options import Assignments, DataRoot, Json, option
from fedtd_fast.errors import InputError

MOST_ROWS = 25
MOST_SKEWED = 5
COUNTS = {
    "graphs": "Graphs",
    "nodes": "Nodes",
    "largest_graph": "  in the largest graph",
    "unlabelled": "  without a label",
    "isolated": "  without an edge",
    "edges": "Edges",
    "samples": "Samples",
    "training_samples": "  for training",
    "test_samples": "  for testing",
    "features": "Features",
    "classes": "Classes",
}
MEASURES = ("size", "nodes", "edges", "train", "validation", "test", "classes", "skew")


def command(
    context: typer.Context,
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="A name from `fedtd list`, or a path.")],
    data_root: DataRoot = None,
    partition: Annotated[str | None, option("NAME", "How the data are dealt to clients. [default: iid]")] = None,
    clients: Annotated[int | None, option("N", "Number of clients. [default: 10]")] = None,
    seed: Annotated[int | None, option("N", "[default: 0]")] = None,
    protocol: Annotated[str | None, option("NAME", "default, or paper for the papers' own recipe.")] = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Show what a dataset holds, and how a run would split it."""
    given = {name: value for name, value in context.params.items() if value is not None}
    options = {name: value for name, value in given.items() if name not in ("assignments", "as_json")}
    found = _inspect(options | {"set": assignments})
    if as_json:
        print(json.dumps(found, allow_nan=False))
    else:
        _print(found)


def _inspect(options: dict[str, Any]) -> dict[str, Any]:
    from fedtd_fast.config import Config
    from fedtd_fast.engine import preflight

    preflight.check_names(Config.from_options(options))

    from fedtd_fast.data import inspection
    from fedtd_fast.importers import federate

    preflight.check_settings(Config.from_options(options))
    config = Config.from_options(options | federate.implied_options(options))
    whole = federate.read_whole(config)
    found = {"dataset": config.dataset, "kind": federate.reader_of(config.dataset).kind}
    found |= inspection.describe_data(whole) | {"partition": config.partition, "seed": config.seed}
    try:
        federation = federate.federate(config, whole)
    except InputError as error:
        if options.keys() & {"partition", "clients"}:
            raise
        # What was read is worth seeing even if it is too small for a split that nobody asked for.
        return found | {"clients": [], "notes": [*found["notes"], f"The default split fails: {error}"]}
    return found | {
        "edges_kept": getattr(federation, "edges_kept", None),
        "clients": inspection.describe_clients(federation),
        "dropped": found["dropped"] + inspection.lost_in_dealing(whole, federation),
        "notes": [note for note in federation.notes if note not in found["dropped"]],
    }


def _print(found: dict[str, Any]) -> None:
    from fedtd_fast.cli.printing import print_table, say

    shape = " of " + " x ".join(map(str, found["shape"])) if found["kind"] == "image" else ""
    facts = [("Data", f"{found['dataset']}, {found['kind']}{'s' * bool(shape)}{shape}")]
    facts += [(label, _shown(found[name])) for name, label in COUNTS.items() if name in found]
    if found["named_clients"]:
        facts.append(("Own clients", f"{found['named_clients']:,}, which --partition natural keeps whole"))
    if found.get("homophily") is not None:
        facts.append(("Homophily", f"{found['homophily']:.3f} of the edges between labelled nodes stay in one class"))
    print_table(facts)
    say()
    counts = found["class_counts"]
    rows = [
        (number, name, _shown(count), f"{count / sum(counts):.1%}")
        for number, (name, count) in enumerate(zip(found["class_names"][:MOST_ROWS], counts, strict=False))
    ]
    print_table(rows, ["class", "name", "count", "share"], numbers_from=2)
    if len(counts) > MOST_ROWS:
        say(f"and {len(counts) - MOST_ROWS:,} more, which --json lists")
    if found["clients"]:
        say()
        say(f"{len(found['clients']):,} clients, {found['partition']} partition, seed {found['seed']}", "bold")
        if found["edges_kept"] is not None:
            say(f"They keep {found['edges_kept']:.1f}% of the edges.")
        _print_clients(found["clients"], found["class_names"])
    say()
    for line in found["dropped"] or ["nothing."]:
        say(f"Dropped: {line}")
    for line in found["notes"]:
        say(f"Note: {line}")


def _print_clients(clients: list[dict[str, Any]], class_names: list[str]) -> None:
    import numpy as np

    from fedtd_fast.cli.printing import print_table, say

    measures = [name for name in MEASURES if name in clients[0]]
    if len(clients) > MOST_ROWS:
        ranked = {name: np.sort([one[name] for one in clients if one[name] is not None]) for name in measures}
        levels = {"least": 0, "lower quartile": 0.25, "median": 0.5, "upper quartile": 0.75, "most": 1}
        rows = [
            [level, *(_shown(values[round(share * (len(values) - 1))].item()) for values in ranked.values())]
            for level, share in levels.items()
        ]
        print_table(rows, ["over clients", *measures], numbers_from=1)
        say()
        say(f"The {MOST_SKEWED} most skewed; --json lists them all")
        clients = sorted(clients, key=lambda client: -(client["skew"] or 0))[:MOST_SKEWED]
    rows = [
        [
            client["client"] if client["name"] is None else f"{client['client']} {client['name']}",
            f"{class_names[client['largest_class']]} ({client['largest_share']:.0%})" if client["classes"] else "-",
            *(_shown(client[name]) for name in measures),
        ]
        for client in clients
    ]
    print_table(rows, ["client", "largest class", *measures], numbers_from=2)
    say("Skew is the share of a client's labels that would have to change to match all clients together.")


def _shown(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
