"""A cell's key follows the code that runs, and nothing else in its files."""

import ast
import shutil
from pathlib import Path

import pytest

import fedtd_fast
from fedtd_fast import cache
from fedtd_fast.storage.fingerprints import essence
from fedtd_fast.studies.definition import read_definition
from fedtd_fast.studies.runner import Plan

METHOD = """
from dataclasses import dataclass
from fedtd_fast.defenses.base import Defense, Verdict
from steps import size

@dataclass
class Mine(Defense):
    def aggregate(self, round):
        from steps.late import SIGN
        step = super().aggregate(round).model - round.model
        return Verdict(round.model + SIGN * size.RATE * step)
"""
FILES = {
    "mine.py": METHOD,
    "steps/__init__.py": "",
    "steps/size.py": "from .deep import RATE\n",
    "steps/deep.py": "RATE = 1\n",
    "steps/late.py": "SIGN = 1\n",
    "unused.py": "A = 1\n",
}
STUDY = 'defense = "mine.py:Mine"\n'


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())

    for name, text in FILES.items():
        write(name, text)
    return write


@pytest.mark.parametrize(
    ("name", "text", "same"),
    [
        ("steps/deep.py", "RATE = 2\n", False),
        ("steps/late.py", "SIGN = -1\n", False),
        ("steps/__init__.py", "A = 1\n", False),
        ("mine.py", METHOD.replace("+ SIGN", "- SIGN"), False),
        ("unused.py", "A = 2\n", True),
        ("steps/deep.py", '"""The rate."""\n\nRATE = 1  # not 2', True),
        ("mine.py", "\ufeff# Mine\n" + METHOD.replace("\n", "\r\n"), True),
        ("mine.py", METHOD.replace("round):\n", "round):\n        'Scaled.'\n"), True),
    ],
)
def test_a_key_changes_with_what_a_method_imports_and_not_with_its_comments(write, study_file, name, text, same):
    (before,) = Plan(read_definition(study_file(STUDY))).cells
    write(name, text)
    (after,) = Plan(read_definition(study_file(STUDY))).cells
    assert (before.key == after.key) == same


def test_the_new_cell_runs_the_edited_code_in_the_same_process(write, play):
    learning = play(STUDY).cells[0].result
    write("steps/deep.py", "RATE = 0\n")
    frozen = play(STUDY).cells[0].result
    assert frozen["accuracy"] == frozen["untrained_accuracy"] != learning["accuracy"]


def test_two_folders_with_files_of_the_same_names_keep_their_own_code(write, play):
    method = METHOD.replace("from steps import", "import").replace("from steps.late import SIGN", "SIGN = 1")
    for folder, rate in (("a", 1), ("b", 0)):
        write(f"{folder}/size.py", f"RATE = {rate}")
        write(f"{folder}/rule.py", method)
    learning, frozen = play('grid.defense = ["a/rule.py:Mine", "b/rule.py:Mine"]').cells
    assert frozen.result["accuracy"] == frozen.result["untrained_accuracy"] != learning.result["accuracy"]


def test_a_file_is_found_beside_the_study_from_any_folder_and_under_one_key(write, study_file, tmp_path, monkeypatch):
    (away,) = Plan(read_definition(study_file(STUDY))).cells
    monkeypatch.chdir(tmp_path)
    (here,) = Plan(read_definition("study.toml")).cells
    assert away.key == here.key and here.get("defense") == "mine.py:Mine"
    (tmp_path / "elsewhere").mkdir()
    (from_working_folder,) = Plan(read_definition(shutil.move("study.toml", "elsewhere"))).cells
    assert from_working_folder == here


def without_docstrings(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            is_text = [isinstance(at, ast.Expr) and isinstance(getattr(at.value, "value", None), str) for at in body]
            node.body = [at for at, text in zip(body, is_text, strict=True) if not text] or [ast.Pass()]
    return tree


def test_the_essence_is_what_pythons_parser_finds():
    checked = 0
    for path in sorted(Path(fedtd_fast.__file__).parent.rglob("*.py"))[::5]:
        expected = ast.dump(without_docstrings(path.read_bytes()))
        # A body that was only a docstring is now empty, which Python cannot parse.
        if "Pass()" not in expected:
            assert ast.dump(ast.parse(essence(path.read_bytes()).replace(b"\0", b"\n"))) == expected, path
            checked += 1
    assert checked > 20


@pytest.mark.parametrize(
    "template",
    ['a = "#{}"', "f(\n    '{}'\n)", 'a = \\\n    "{}"', 'a = """\n\n# {}\n"""', 'f"{{g({})}}"', "'{}'.join(a)"],
)
def test_text_that_the_code_uses_counts(template):
    assert essence(template.format(1).encode()) != essence(template.format(2).encode())


def test_code_that_is_named_but_absent_is_an_error():
    with pytest.raises(FileNotFoundError):
        cache.source_digest("no/such/package")
