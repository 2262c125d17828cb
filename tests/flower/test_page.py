"""docs/flower.md: its apps run, and its lists are complete."""

import dataclasses
import re
from pathlib import Path

from fedtd_fast import load_model
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.flower.choices import UNAVAILABLE
from fedtd_fast.flower.strategy import Options

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/flower.md").read_text()


def test_its_server_and_client_train_a_model(grid, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples/flower")
    from defended_app.task import Net, make_graph

    names = {"Net": Net, "my_graph": make_graph}
    for code in re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL):
        exec(code, names)
    names["main"](grid({node: lambda message, node=node: names["train"](message, node) for node in (5, 6, 7)}), None)
    unseen = make_graph(0)
    labels = load_model("deployed.safetensors", Net)(unseen.x, unseen.edge_index).argmax(1)
    assert (labels == unseen.y).float().mean() > 0.5


def test_it_lists_every_option_and_every_defense_that_is_refused():
    assert all(f" `{option.name}`" in PAGE for option in dataclasses.fields(Options))
    table = PAGE.partition("### Which defenses")[2].partition("###")[0]
    refused = {name for name in DEFENSES.names() if any(need in DEFENSES.load(name)().needs for need in UNAVAILABLE)}
    assert set(re.findall(r"`([\w-]+)`", table)) - {"composed", "root-update"} == refused
