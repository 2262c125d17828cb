"""`fedtd list NAME`, and the words behind it."""

import dataclasses
import json
import pkgutil
import tomllib
from pathlib import Path

import pytest

import fedtd_fast
from fedtd_fast import about, settings
from fedtd_fast.about.entries import NEEDS, entries
from fedtd_fast.about.fields import spelled
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.defenses.base import Needs
from fedtd_fast.engine import catalog
from fedtd_fast.importers import FORMATS
from fedtd_fast.studies.definition import read_definition

OWN_DEFENSE = '''
from dataclasses import dataclass

import torch

from fedtd_fast.defenses.krum import MultiKrum

print("loaded")


@dataclass
class Mine(MultiKrum):
    """Krum [bold]with[/bold] patience."""

    patience: int = 3
    start: torch.Tensor | None = None
'''


def by_name(entry):
    return {setting["name"]: setting for setting in entry["settings"]}


def test_a_defense_has_its_paper_needs_settings_and_departures(fedtd):
    ran = fedtd("list Multi-Krum")
    text = " ".join(ran.out.split())
    assert ran.status == 0
    assert "Paper Blanchard et al., NeurIPS 2017 Needs the number of attackers, K ≥ 2f + 3 Departures It scores" in text
    assert "defense.keep unset How many are averaged. Unset, K − f. [a whole number from 1]" in text
    assert "defense.attackers" in text


def test_a_name_has_an_entry_for_each_class_that_it_stands_for(fedtd):
    nodes, graphs = json.loads(fedtd("list gta --json").out)["entries"]
    assert (nodes["kinds"], graphs["kinds"]) == (["graph"], ["whole-graph"])
    assert [by_name(entry)["attack.trigger_size"]["default"] for entry in (nodes, graphs)] == [4, 5]
    assert by_name(nodes)["attack.features"]["choices"] == ["learned", "bounded"]
    assert by_name(nodes)["attack.poison_rate"]["values"] == "a number from 0 to 1"


def test_departures_come_from_shared_bases_but_not_from_other_methods():
    assert any("narrower" in text for text in entries("ugba")[0].departures)
    assert not set(entries("a3fl")[0].departures) & set(entries("badnets")[0].departures)


def test_a_class_of_your_own_is_not_given_its_parents_paper(fedtd):
    Path("mine.py").write_text(OWN_DEFENSE)
    (entry,) = json.loads(fedtd("list mine.py:Mine --json").out)["entries"]
    assert (entry["summary"], entry["paper"], entry["departures"]) == ("Krum [bold]with[/bold] patience.", "", [])
    assert list(by_name(entry)) == ["defense.patience", "defense.start", "defense.keep", "defense.attackers"]
    assert "[bold]with[/bold]" in fedtd("list mine.py:Mine").out


@pytest.mark.parametrize(
    ("name", "message"),
    [("flam", "Did you mean 'flame'?"), ("json:loads", "neither an attack nor"), ("gone.py:Mine", "cannot load")],
)
def test_a_wrong_name_is_a_clear_error(fedtd, name, message):
    ran = fedtd("list", name)
    assert ran.status == 2 and message in ran.err and not ran.out


def test_a_preset_is_printed_as_a_file_that_can_be_run(fedtd):
    Path("copy.toml").write_text(fedtd("list fedtd-main").out)
    assert dataclasses.replace(read_definition("copy.toml"), name="fedtd-main") == read_definition("fedtd-main")


@pytest.mark.parametrize(("flag", "options"), [("", {}), ("--protocol paper", {"protocol": "paper"})])
def test_the_defaults_are_those_that_a_run_takes(flag, options):
    names = {"dataset": "synthetic", "partition": "iid", "model": "gat", "attack": "none", "defense": "fedtd"}
    used = fedtd_fast.run(**names, **options, rounds=1, local_epochs=1).config["set"]
    found = (setting for name in (*names.values(), "train") for setting in entries(name)[0].settings)
    listed = {setting.name: setting.other_defaults.get(flag, setting.default) for setting in found}
    assert listed.keys() == used.keys()
    # FedTD asks for its paper's network, whatever the model's own default.
    assert used["model.layer_norm"] and not listed.pop("model.layer_norm")
    assert {name: value for name, value in listed.items() if value is not None}.items() <= used.items()


def test_a_printed_default_can_be_typed_back():
    for name in DEFENSES.names():
        cls, (entry,) = DEFENSES.load(name), entries(name)
        typed = {one.name.partition(".")[2]: spelled(one.default) for one in entry.settings if one.default is not None}
        assert settings.values_of(settings.build(cls, typed)) == settings.values_of(cls())


def test_every_name_has_a_summary_and_every_setting_a_meaning():
    names = [*(name for names in catalog.names().values() for name in names), *FORMATS.names(), "train"]
    found = [entry for name in names for entry in entries(name) if entry.built_in]
    lacking = [entry.name for entry in found if not entry.summary]
    lacking += [f"{entry.name}: {one.name}" for entry in found for one in entry.settings if not one.meaning]
    assert not lacking, "Describe these in python/fedtd_fast/about/."
    assert NEEDS.keys() == {need.name for need in Needs}


@pytest.mark.parametrize("file", sorted(Path(about.__file__).parent.glob("*.toml")), ids=lambda file: file.stem)
def test_the_words_are_for_classes_and_settings_that_exist(file):
    for path, words in tomllib.loads(file.read_text(encoding="utf-8")).items():
        cls = pkgutil.resolve_name(f"fedtd_fast.{file.stem}.{':'.join(path.rsplit('.', 1))}")
        assert words.keys() <= {"summary", "paper", "needs", "departures", "notes", "settings"}, path
        assert words.get("settings", {}).keys() <= {field.name for field in dataclasses.fields(cls) if field.init}, path
