"""`fedtd list`."""

import json

from fedtd_fast.cli.options import Json


def command(as_json: Json = False) -> None:
    """List the names of datasets, methods and studies."""
    from fedtd_fast.cli.printing import print_table
    from fedtd_fast.engine import catalog
    from fedtd_fast.studies import preset_names

    names = catalog.names() | {"studies": preset_names()}
    if as_json:
        print(json.dumps(names))
    else:
        print_table((plural, ", ".join(entries)) for plural, entries in names.items())
