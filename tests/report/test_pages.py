"""Whole pages of studies that could mislead: what a reader is told, and where."""

import html
import re

import pytest

from fedtd_fast.report import build, labels, plotting, sheets
from fedtd_fast.report.sections import heat_maps, means, records, summary, sweeps
from tests.report.made_up import Unpainted, cell, grid_of, save, texts

# Accuracy and attack success under each of two attacks.
SCORES = {
    "fedavg": {"ba": (83, 90), "ws": (83, 92)},
    "flame": {"ba": (83, 12), "ws": (74.5, 1)},
    "median": {"ba": (82, 50), "ws": (82, 60)},
    "krum": {"ba": (70, 95), "ws": (70, 95)},
    "oracle": {"ba": (83, 3), "ws": (83, 3)},
}


def run(axes, accuracy, success, **more):
    found = {"attack_success_without_target": success, "target_without_trigger": 1.0, "victims": 100}
    return cell(axes, accuracy, 100 - success, options={"attack.count_target": False}, **found | more)


def comparison(scores=SCORES, seeds=3, change=lambda *place: {}):
    return [
        run(
            {"attack": attack, "defense": defense, "seed": seed},
            **{"accuracy": accuracy + seed - 1, "success": success} | change(attack, defense, seed),
        )
        for attack in ("ba", "ws")
        for defense, under in scores.items()
        for accuracy, success in [under[attack]]
        for seed in range(seeds)
    ]


@pytest.fixture
def page_of(tmp_path, monkeypatch):
    """The text of the header and of each section, with " | " between a table's boxes. No figure is saved."""
    monkeypatch.setattr(sheets.Canvas, "sheets", lambda self: [])

    def parts(cells):
        page = build.write_report(save(tmp_path, cells)).read_text(encoding="utf-8")
        found = re.findall('<header>(.*?)</header>|<section id="(.*?)">(.*?)</section>', page, re.DOTALL)
        plain = (
            (name or "header", re.sub("<.*?>", "", (top + body).replace("</td>", " | "))) for top, name, body in found
        )
        return {name: " ".join(html.unescape(text).split()) for name, text in plain} | {"source": page}

    return parts


def test_the_ranking_shows_what_the_winner_costs_and_who_is_worse_than_no_defense(page_of):
    page = page_of(comparison())
    ranking = page["worst-case"]
    assert re.search(r"1 \| FLAME \| BA \|.*?83.0.*?\| 74.5 ±2.5 under WS; 8.5 below no defense \|", ranking)
    assert "3 | Krum worse than no defense |" in ranking and "2 | Median |" in ranking
    assert "First place is uncertain" not in ranking and "The order is firm" in ranking
    assert "at worst 8.5 points below that with no defense (WS)" in page["summary"]
    assert "missing" not in page["header"] and "face value" not in page["header"]


def test_a_close_ranking_says_so_in_words(page_of):
    close = SCORES | {"median": {"ba": (82, 11), "ws": (82, 11)}}
    page = page_of(
        comparison(close, change=lambda _, name, seed: {"success": 16 - 6 * seed} if name == "median" else {})
    )
    assert "First place is uncertain" in page["worst-case"]
    assert "Median is not shown to be better than FLAME. It beat FLAME in 2 of 3 seeds." in page["worst-case"]


def test_one_seed_claims_no_certainty(page_of):
    page = page_of(comparison(seeds=1))
    assert all("the order may be chance" in page[name] for name in ("worst-case", "summary"))
    assert "±" not in page["results"] and "is firm" not in page["source"]


def test_a_crashed_cell_is_on_the_first_screen(page_of):
    page = page_of(comparison(change=lambda *place: {"error": "no memory"} if place == ("ws", "flame", 1) else {}))
    assert page["header"].startswith("made up Part of this study is missing: of its 30 cells, 1 failed.")
    assert "no memory | WS, FLAME, seed=1 |" in page["unfinished"]


def test_a_failed_attack_is_on_the_first_screen_and_marked_in_the_open_table_of_verdicts(page_of):
    page = page_of(comparison(change=lambda attack, *_: {"success": 2} if attack == "ws" else {}))
    assert "Of 10 groups of cells, the attack failed even with no defense in 5." in page["header"]
    assert "FLAME, WS × failed |" in page["verdicts"] and "FLAME, BA | learned |" in page["verdicts"]
    assert re.search('<details class="block" open>\\s*<summary><h3>Verdict of each', page["source"])


def test_a_caption_says_what_each_attack_knew(page_of):
    page = page_of(comparison(change=lambda attack, *_: {"knowledge": "own" if attack == "ba" else "rule"}))
    said = "Attackers know only their own data (BA) or the defense (WS)."
    assert all(said in page[name] for name in ("worst-case", "summary", "results"))


def test_too_few_victims_are_counted(page_of):
    page = page_of(comparison(change=lambda attack, *_: {"victims": 5} if attack == "ws" else {}))
    assert "too few victims in 5" in page["header"] and "Victims5 to 100" in page["header"]
    assert "FLAME, WS | learned | too few victims | – | 5 |" in page["verdicts"]


def test_a_warning_names_its_cells_and_the_verdict_counts_them_alike(page_of):
    def change(attack, defense, seed):
        if (attack, defense, seed) == ("ba", "fedavg", 2):
            return {"success": 4, "warnings": ["The attack fails."]}
        return {"warnings": ["Odd weights."]} if defense in ("median", "krum") else {}

    page = page_of(comparison(change=change))
    assert "In 1 cell with attack=ba, defense=fedavg, seed=2 (1 of 3 seeds): The attack fails." in page["summary"]
    assert "In 12 cells with defense=median or krum: Odd weights." in page["summary"]
    assert "FedAvg, BA | learned | attack failed with no defense in 1 of 3 seeds |" in page["verdicts"]


def test_a_defense_broken_in_one_seed_says_so_and_its_seeds_are_drawn(tmp_path):
    scores = {"fedavg": (60, 61, 62), "flame": (1, 2, 99)}
    grid = grid_of(
        tmp_path, [run({"defense": at, "seed": seed}, 80, scores[at][seed]) for at in scores for seed in range(3)]
    )
    assert means.results(grid, Unpainted()).blocks[0].rows[1][2].verdict == "broken in 1 of 3 seeds"
    panel = summary.summary(grid, Unpainted()).blocks[0].panels[1]
    assert [[*line.get_xdata()] for line in panel.lines if line.get_gid() == "seeds"] == [[1, 2, 99]]
    assert all(0 <= x <= 100 for line in panel.lines for x in line.get_xdata())


def test_a_numeric_axis_is_a_line_and_a_share_has_its_number_of_attackers(page_of, tmp_path):
    shares = {0.05: 30, 0.1: 30, 0.5: 80}
    cells = [
        run({"malicious": at, "defense": name, "clients": 4}, 80, shares[at])
        for at in shares
        for name in ("fedavg", "flame")
    ]
    page = page_of(cells)
    assert all(
        f"malicious={at}" in page["results"] for at in ("0.05 (1 attacker)", "0.1 (1 attacker)", "0.5 (2 attackers)")
    )
    assert "the shares 0.05 and 0.1 all make 1 attacker" in page["summary"]
    panel = sweeps.sweeps(grid_of(tmp_path, cells), Unpainted()).blocks[0].panels[1]
    assert panel.lines[1].get_xydata().tolist() == [[*point] for point in shares.items()]
    assert panel.get_xticklabels()[-1].get_text() == "0.5\n(2)"


def test_a_control_is_level_along_a_defenses_setting(tmp_path):
    cells = [run({"defense": "fedtd", "defense.tau": tau}, 80, 100 * tau) for tau in (0.25, 0.5)]
    canvas = sweeps.sweeps(grid_of(tmp_path, [*cells, run({"defense": "fedavg"}, 80, 90)]), Unpainted()).blocks[0]
    assert [[*line.get_ydata()] for line in canvas.panels[1].lines] == [[25, 50], [90, 90]]


def test_the_defense_that_ran_first_is_not_charged_for_the_trigger(tmp_path):
    cells = [cell({"defense": name}, setup_seconds=seconds) for name, seconds in (("flame", 28.0), ("fedtd", 0.1))]
    (table,) = records.times(grid_of(tmp_path, cells), Unpainted()).blocks
    assert texts(table) == [["FLAME", "500.0", "0.5"], ["FedTD", "500.0", "0.5"]]


def test_all_tables_is_a_whole_document_and_each_table_names_its_packages(page_of, tmp_path):
    assert "needs \\usepackage{booktabs,graphicx}" in page_of(comparison())["results"]
    whole, one = ((tmp_path / "report" / name).read_text(encoding="utf-8") for name in ("tables.tex", "results-1.tex"))
    first, rest = one.split("\n", 1)
    assert first.startswith("%") and "booktabs" in first and rest in whole and "\\input" not in whole


@pytest.mark.parametrize("width", [sheets.PAGE_WIDTH, sheets.PHONE_WIDTH])
def test_a_verdict_stands_between_its_panel_and_that_panels_title(tmp_path, width):
    cells = [
        run(
            {"dataset": name, "attack": attack, "defense": at},
            20 if (name, at) == ("cora", "krum") else 80,
            90,
            majority_accuracy=30,
        )
        for name in ("cs", "cora", "photo", "actor", "pubmed")
        for attack in ("neurotoxin", "model-replacement")
        for at in ("fedavg", "krum")
    ]
    with plotting.style():
        canvas = heat_maps.heat_maps(grid_of(tmp_path, cells), Unpainted()).blocks[0]
        canvas.arrange(canvas.panels, width)
        canvas.figure.draw_without_rendering()
    (panel,) = (at for at in canvas.panels if at.get_title() == "Cora")
    (note,) = (text.get_window_extent() for text in panel.texts if "did not learn" in text.get_text())
    assert panel.get_window_extent().y1 <= note.y0 and note.y1 <= panel.title.get_window_extent().y0
    ticks = panel.get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["Neurotoxin", "model-\nreplacement"]
    assert ticks[0].get_window_extent().x1 < ticks[1].get_window_extent().x0


def test_a_panel_with_no_title_keeps_its_verdict(tmp_path):
    cells = [
        run({"dataset": name, "defense": at}, 20 if (name, at) == ("e", "krum") else 80, 90, majority_accuracy=30)
        for name in "abcde"
        for at in ("fedavg", "krum")
    ]
    with plotting.style():
        (sheet,) = heat_maps.heat_maps(grid_of(tmp_path, cells), sheets.Painter(["svg"])).blocks[0].sheets
    assert b"Krum under e: did not" in sheet.files["svg"]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("Attackers' weight", ["Attackers'", "weight"]),
        ("a Opt-GDBA", ["a", "Opt-GDBA"]),
        ("partition.alpha=0.125", ["partition.", "alpha=", "0.125"]),
    ],
)
def test_labels_break_only_between_words(text, lines):
    assert labels.lines(text, 8) == lines
