"""The files that `fedtd report` writes."""

import csv
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pandas
import pytest

from fedtd_fast import load_study
from fedtd_fast.cli import main
from fedtd_fast.report.build import write_report
from fedtd_fast.report.labels import plain
from tests.report.made_up import cell, save


def sections_of(folder):
    return re.findall('<section id="(.*?)"', (folder / "report.html").read_text(encoding="utf-8"))


def test_a_real_study_has_the_sections_of_its_data_and_no_others(real):
    assert sections_of(real) == [
        *("summary", "results", "verdicts", "heat-maps", "differences", "curves", "detection", "weights"),
        *("virtual-graph", "features", "labels", "scaling", "time", "settings"),
    ]


def test_every_link_leads_to_a_file_and_nothing_to_the_network(real):
    page = (real / "report.html").read_text(encoding="utf-8")
    links = set(re.findall('(?:href|src)="(?!#|data:)(.*?)"', page))
    assert {real / link for link in links} == {*(real / "report").glob("[!.]*"), real / "results.csv"}
    assert all(path.read_bytes().startswith(b"%PDF") for path in (real / "report").glob("*.pdf"))


def test_means_and_curves_agree_with_pandas(real):
    expected = load_study(real).groupby(["clients", "defense"]).balanced.mean().to_dict()
    for name, query in (("means", "n == 2"), ("curves", "n == 2 and round == 2")):
        rows = pandas.read_csv(real / "report" / f"{name}.csv").query(f"metric == 'balanced' and {query}")
        assert rows.set_index(["clients", "defense"])["mean"].to_dict() == pytest.approx(expected)


def test_names_stay_text_in_figures_and_spreadsheets(awkward, awkward_names):
    drawn = {node.text for node in ElementTree.parse(awkward / "report" / "summary.svg").iter()}
    assert {plain(name) for name in awkward_names if len(name) <= 32} <= drawn
    assert (awkward / "report" / "summary.png").read_bytes().startswith(b"\x89PNG")
    with (awkward / "report" / "means.csv").open(newline="", encoding="utf-8") as file:
        assert {row["defense"] for row in csv.DictReader(file)} == {*awkward_names, "'=1+1"} - {"=1+1"}


def test_names_stay_text_in_latex(awkward):
    source = (awkward / "report" / "results-1.tex").read_text(encoding="utf-8")
    assert (
        r"\$\textbackslash{}frac\{\$ 50\% \#1 a\_b \textasciicircum{}\textasciitilde{} \textbackslash{}input" in source
    )
    assert "\n{[}\\_hidden]\\textbackslash{}x1b\\textbackslash{}n & " in source


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("study", ["real", "awkward", "wide"])
def test_the_tables_compile(study, request, tmp_path):
    folder = shutil.copytree(request.getfixturevalue(study) / "report", tmp_path / "copy")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "tables"]
    ran = subprocess.run(command, cwd=folder, capture_output=True, timeout=120)
    assert ran.returncode == 0, ran.stdout[-2000:]
    assert b"Overfull" not in ran.stdout and b"Float too large" not in ran.stdout


def test_a_study_with_no_result_yet_lists_its_cells(tmp_path):
    write_report(save(tmp_path, [cell({"seed": 0}, error="out of memory"), cell({"seed": 1}, finished=False)]))
    assert sections_of(tmp_path) == ["summary", "unfinished"]
    assert pandas.read_csv(tmp_path / "report" / "unfinished.csv").error.fillna("").tolist() == ["out of memory", ""]


def test_a_search_shows_every_candidate(tmp_path):
    candidates = [{"settings": {"defense.tau": 0.4}, "score": None}, {"settings": {"defense.tau": 0.6}, "score": 71.0}]
    search = [{"axes": {}, "metric": "balanced", "chosen": {"defense.tau": 0.6}, "candidates": candidates}]
    page = write_report(save(tmp_path, [cell({})], search=search)).read_text(encoding="utf-8")
    assert "<b>tau=0.6</b>" in page
    assert "tau=0.4: no score; tau=0.6: 71.0" in page


def test_a_narrower_report_clears_only_what_the_last_one_wrote(awkward, tmp_path, capsys):
    folder = shutil.copytree(awkward, tmp_path / "study")
    (folder / "report" / "mine.pdf").write_text("mine")
    with pytest.raises(SystemExit, match="0"):
        main(["report", str(folder), "--where", "defense==1+1", "--where", "seed=1"])
    assert str(folder / "report.html") in capsys.readouterr().out
    assert [path.name for path in (folder / "report").glob("*.pdf")] == ["mine.pdf"]
    assert pandas.read_csv(folder / "report" / "means.csv").query("metric == 'accuracy'")["mean"].tolist() == [64]
    assert "Only part of the study" in (folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("folder", "where", "message"),
    [
        ("absent", "seed=0", "holds no study"),
        (".", "seed", "AXIS=VALUE"),
        (".", "sed=0", "Did you mean 'seed'"),
        (".", "seed=7", "unknown value of seed '7'"),
        (".", "seed=0", "cannot write"),
    ],
)
def test_mistakes_exit_with_2_and_name_the_cause(tmp_path, capsys, folder, where, message):
    (save(tmp_path, [cell({"seed": 0})]) / "report").write_text("a file in the folder's place")
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(tmp_path / folder), "--where", where])
    assert message in capsys.readouterr().err
