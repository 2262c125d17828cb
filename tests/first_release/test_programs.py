"""The first release's examples, and the code of its docs (programs/), run unchanged. Only their length is cut."""

import json
import re
import shlex
import shutil
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest
import torch

from fedtd_fast import cli, load_model, run
from fedtd_fast.config import Config
from fedtd_fast.engine import preflight
from fedtd_fast.engine.federation import Federation
from fedtd_fast.studies.definition import read_definition
from fedtd_fast.studies.runner import Plan
from tests.flower.conftest import grid  # noqa: F401

HERE = Path(__file__).parent
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def short_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(shutil.copytree(HERE / "examples", "examples"))
    set_up = Federation.__init__

    def set_up_shorter(self, config):
        learned = config.attack in (None, "renyi", "ugba") and config.dataset != "mnist"
        steps = {"attack.generator_steps": 2} if learned else {}
        set_up(self, replace(config, rounds=min(config.rounds, 2), set=config.set | steps))

    monkeypatch.setattr(Federation, "__init__", set_up_shorter)
    forget_the_flower_app()
    yield
    forget_the_flower_app()


def forget_the_flower_app():
    """Today's example has the same name, and other tests import it."""
    for name in [name for name in sys.modules if name.startswith("defended_app")]:
        del sys.modules[name]


def blocks(page, language):
    return [code for own, code in BLOCK.findall((HERE / f"programs/{page}.md").read_text()) if own == language]


def command(line):
    program, *words = shlex.split(line)
    with pytest.raises(SystemExit) as exited:
        cli.main(words + ["--seeds", "1", "--workers", "0"] * (words[0] == "compare"))
    assert (program, exited.value.code) == ("fedtd", 0), line


def follow(page, **names):
    names["__name__"] = __name__
    for language, code in BLOCK.findall((HERE / f"programs/{page}.md").read_text()):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            for line in code.splitlines():
                command(line)
    return names


@pytest.mark.parametrize("name", ["custom_attack", "custom_defense", "numba_feature"])
def test_an_example_runs_by_its_own_command(name, capsys):
    command(re.search("^fedtd run.*", Path(f"examples/{name}.py").read_text(), re.MULTILINE)[0] + " --json")
    result = json.loads(capsys.readouterr().out)
    assert result["engine"] == "native" and result["accuracy"] > result["majority_accuracy"]


def test_the_flower_example(grid):  # noqa: F811
    from defended_app import client, server

    options = {"defense": "fedtd", "settings": "tau=0.6", "attackers": 1, "clients": 3, "rounds": 2, "seed": 0}
    options |= {"timeout": 9, "out": "out", "save-uploads": True}

    def app(node):
        own = {"partition-id": node, "poisoned": node == 5}
        return lambda message: client.train(message, SimpleNamespace(run_config=options, node_config=own, node_id=node))

    server.main(grid({node: app(node) for node in (5, 6, 7)}), SimpleNamespace(run_config=options))
    assert [own["judged"] for own in json.loads(Path("out/outcomes.json").read_text())["rounds"]] == [[5, 6, 7]] * 2


def test_the_flower_page(grid):  # noqa: F811
    from defended_app.task import Net, make_graph

    names, unseen = follow("flower", Net=Net, my_graph=make_graph), make_graph(0)
    names["main"](grid({node: lambda message, node=node: names["train"](message, node) for node in (5, 6, 7)}), None)
    labels = load_model("deployed.safetensors", Net)(unseen.x, unseen.edge_index).argmax(1)
    assert (labels == unseen.y).float().mean() > 0.4


def test_the_tutorial():
    names = follow("tutorial")
    assert list(pandas.read_csv("labels.csv").label) == [names["model"].class_names[at] for at in names["guarded"]]
    assert Path("comparison/report.html").exists() and names["result"].accuracy > 33


def test_the_pages_that_need_no_dataset():
    assert follow("api")["result"].config["set"]["defense.tau"] == 0.6 and Path("first/result.json").exists()
    assert follow("your-data")["result"].config["clients"] == 4
    assert follow("kernels")["features"].shape == (5, 5)
    assert run(defense=follow("extending")["ShortUpdates"], attack="none").tnr is not None


def test_the_pages_on_cora_and_mnist(data_root):
    assert follow("running")["result"].config["dataset"] == "cora"
    assert follow("your-model", x=torch.rand(3, 1433), edge_index=torch.tensor([[0], [1]]))["logits"].shape == (3, 7)
    assert follow("images-and-tables")["Stripe"]().row == 1


def test_the_pages_toml_files_and_reading_a_study():
    for text in (*blocks("defenses", "toml"), *blocks("running", "toml")):
        options = tomllib.loads(text)
        options.pop("controls", None)
        preflight.check_settings(Config.from_options(options))
    Path("study.toml").write_text(blocks("studies", "toml")[0])
    assert len(Plan(read_definition("study.toml")).cells) == 30
    shutil.copytree(HERE / "files/study", "results/main")
    assert len(follow("studies")["table"]) == 6
