"""The docs' commands run or parse, and their links lead somewhere."""

import dataclasses
import inspect
import re
import shlex
import tomllib
from pathlib import Path

import pandas
import pytest

import fedtd_fast
from fedtd_fast import cli
from fedtd_fast.about.entries import entries
from fedtd_fast.attacks.base import Attack
from fedtd_fast.config import Config, flat_options
from fedtd_fast.defenses.base import Defense
from fedtd_fast.engine import preflight
from fedtd_fast.studies import comparison, preset_names
from fedtd_fast.studies.runner import Plan
from fedtd_fast.training.hooks import Method

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Later flags win, so these shorten a command without changing what it exercises.
SHORTER = {"run": "--rounds 3 --set attack.generator_steps=2"}
SHORTER["compare"] = f"{SHORTER['run']} --seeds 1 --workers 0"
SHORTER["audit"] = "--rounds 2 --local-epochs 1 --trials 2 --seeds 2 --workers 0"


def follow(page, stop=None):
    """Runs a page's code in order, up to the heading `stop`, and returns its Python names."""
    names, text = {"__name__": __name__}, (ROOT / "docs" / page).read_text()
    for language, code in BLOCK.findall(text.partition(stop)[0] if stop else text):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language != "toml":
            for program, *words in (shlex.split(line, comments=True) for line in code.splitlines()):
                with pytest.raises(SystemExit) as exited:
                    cli.main([*words, *SHORTER.get(words[0], "").split()])
                assert (program, exited.value.code) == ("fedtd", 0), words
    return names


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FEDTD_DATA", raising=False)
    names, labels = follow("tutorial.md"), pandas.read_csv("labels.csv")
    assert list(labels.id) == list(names["nodes"].id)
    assert list(labels.label) == [["home", "office", "school"][number] for number in names["predicted"]]
    assert (labels.label == ["home", "office", "school"] * 300)[800:].mean() > 0.8
    assert "Defenses by their worst case" in Path("comparison/report.html").read_text()
    audit = Path("audit/audit.html").read_text()
    findings = re.findall(r"^\| (The [a-z ]+) \|", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE)
    assert "short.py:Short" in audit and len(findings) == 6 and all(title in audit for title in findings)


def test_the_example_of_an_own_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow("your-model.md", stop="## Labelling a graph")
    assert len(pandas.read_csv("labels.csv")) == 3000


def test_every_hook_has_an_example_that_changes_a_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = follow("extending.md")
    found = (value for value in names.values() if isinstance(value, type))
    examples = [cls for cls in found if issubclass(cls, Method) and cls.__module__ == __name__]
    assert "batched" in capsys.readouterr().out
    assert set().union(*(cls.hooks for cls in examples)) >= {*Defense.HOOKS, *Attack.HOOKS}
    options = {"data.nodes": 400, "rounds": 3, "attack": "own-features", "attack.scale": 30, "defense": "fedavg"}
    against_reports = options | {"defense": names["Confident"]}
    for base, option, given in ((Defense, "defense", options), (Attack, "attack", against_reports)):
        plain = fedtd_fast.run(**given)
        results = {cls.__name__: fedtd_fast.run(**given | {option: cls}) for cls in examples if issubclass(cls, base)}
        assert not [name for name, result in results.items() if result.non_finite or result.auc == plain.auc]
    levels = {"UsualLength": "own", "Probing": "rule", "Reversed": "updates", "Boastful": "updates"}
    assert {name: result.knowledge for name, result in results.items()} == levels


def test_the_examples_of_own_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("bank").mkdir()
    nodes = pandas.DataFrame({"id": range(100), "label": ["fraud", "honest"] * 50, "activity": [0.5, 2.5] * 50})
    nodes.assign(branch=["north"] * 50 + ["south"] * 50).to_csv("bank/nodes.csv", index=False)
    pandas.DataFrame({"source": range(98), "target": range(2, 100)}).to_csv("bank/edges.csv", index=False)
    assert follow("your-data.md")["result"].config["clients"] == 4
    assert "2 clients, natural partition" in capsys.readouterr().out


def commands():
    """Those on lines of their own, and those in running text that have options."""
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        lines = re.findall(r"^ *(?:\$ )?(fedtd .*)", text, re.MULTILINE) + re.findall(r"`(fedtd [^`]*)`", text)
        for line in dict.fromkeys(part for whole in lines for part in re.split(r"&&| \| | > ", whole)):
            if line.split()[0] == "fedtd":
                yield pytest.param(shlex.split(line, comments=True)[1:], id=f"{page.name}: {line[:80]}")


def is_example(value):
    """A placeholder, or a file that the reader is to supply."""
    text = str(value)
    named_file = re.search(r"[/:]|\.[a-z]{2,}$", text) and not Path(text.rpartition(":")[0] or text).exists()
    return bool(named_file) or text in ("mine", "shop") or bool(re.fullmatch(r"[A-Z][A-Z_=,.]*", text))


@pytest.mark.parametrize("words", list(commands()))
def test_every_command_parses_and_names_what_exists(words, monkeypatch):
    import typer.main

    monkeypatch.chdir(ROOT)
    if words[0].startswith("-"):
        assert words[0] in ("--help", "--version")
        return
    command = typer.main.get_command(cli.app).commands[words[0]]
    flags = [word.partition("=")[0] for word in words if word.startswith("--")]
    assert set(flags) <= {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
    if words[0] == "list" and len(words) == 2 and not is_example(words[1]):
        assert words[1] in preset_names() or entries(words[1])
    if len(words) <= 2 and words[-1] not in preset_names():
        return
    # Placeholders such as SEED are left unparsed.
    sketch = words[-1].startswith("--") or any(re.fullmatch("[A-Z]+", word) for word in words)
    given = command.make_context(words[0], words[1:], resilient_parsing=sketch).params
    options = {name: value for name, value in given.items() if hasattr(Config, name) and value is not None}
    known = {name: value for name, value in options.items() if not is_example(value)}
    # The settings of the reader's own file are unknown.
    unknown = tuple("data." if name == "dataset" else f"{name}." for name in options.keys() - known.keys())
    assigned = flat_options({"set": [text for text in given.get("assignments") or () if not is_example(text)]})
    known |= {name: value for name, value in assigned.items() if not name.startswith(unknown)}
    if words[0] == "study" and not is_example(given["source"]):
        assert given["source"] in preset_names() or (ROOT / given["source"]).is_file()
    elif words[0] == "compare":
        attacks, defenses = ([*filter(None, (given[name] or "").split(","))] for name in ("attacks", "defenses"))
        assert Plan(comparison.comparison(known, attacks, defenses, 1)).cells
    elif words[0] in ("run", "inspect"):
        preflight.check_names(config := Config.from_options(known))
        if "data." not in unknown:
            preflight.check_settings(config)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_api_page_has_every_public_name_and_argument():
    text = (ROOT / "docs/api.md").read_text()
    assert all(re.search(rf"`(ops\.)?{name}\b", text) for name in (*fedtd_fast.__all__, *fedtd_fast.ops.__all__))
    for name in fedtd_fast.__all__:
        if inspect.isfunction(function := getattr(fedtd_fast, name)):
            written = re.search(rf"^\| `{name}\((.*?)\)`", text, re.MULTILINE)[1]
            assert re.findall(r'(\w+)(?:=[\w"]+)?', written) == list(inspect.signature(function).parameters)


def test_the_examples_of_the_api(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = follow("api.md")
    assert names["result"].config["set"]["defense.tau"] == 0.6 and Path("first/result.json").exists()
    assert names["features"][:, 0].tolist() == [2, 2, 2, 1, 1]


def test_the_page_on_running_has_every_field_of_a_result():
    text = (ROOT / "docs/running.md").read_text()
    names = {field.name for field in dataclasses.fields(fedtd_fast.Result)} - {"model", "model_description"}
    assert not [name for name in names if f"`{name}`" not in text]


def test_the_pages_that_the_source_names_exist():
    files = [*ROOT.glob("python/**/*.py"), *ROOT.glob("python/**/*.toml"), *ROOT.glob("examples/**/*.py")]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and not [page for page in named if not (ROOT / page).exists()]


def test_the_citation_names_this_release():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "CITATION.cff").read_text().splitlines()
    assert {f"title: {project['name']}", f"version: {project['version']}", f"license: {project['license']}"} <= {*lines}
