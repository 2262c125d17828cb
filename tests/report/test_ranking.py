from fedtd_fast.report.ranking import rank
from tests.report.made_up import cell, grid_of

# Accuracy, and the failure rate under each attack. FLAME is the best on average and the worst at its worst.
SCORES = {
    "fedavg": (80, {"renyi": 10, "ugba": 12}),
    "flame": (80, {"renyi": 95, "ugba": 20}),
    "prune": (80, {"renyi": 40, "ugba": 50}),
    "median": (80, {"renyi": 41, "ugba": 40}),
    "no-edges": (30, {"renyi": 80, "ugba": 80}),
    "oracle": (80, {"renyi": 99, "ugba": 99}),
}


def cells(lacking=lambda *place: False):
    return [
        cell(
            {"attack": attack, "defense": defense, "seed": seed},
            accuracy + seed - 1,
            rates.get(attack, 0),
            majority_accuracy=30.0,
            finished=not lacking(attack, defense, seed),
        )
        for attack in ("renyi", "ugba", "none")
        for defense, (accuracy, rates) in SCORES.items()
        for seed in range(3)
    ]


def places(standings):
    return [
        (row["rank"], row["defense"], row["worst_attack"], row["balanced"]) for row in (at.row() for at in standings)
    ]


def test_the_worst_attack_decides_and_controls_stand_apart(tmp_path):
    ranking = rank(grid_of(tmp_path, cells()))
    assert places(ranking.ranked) == [
        (1, "prune", "renyi", 60),
        (1, "median", "ugba", 60),
        (3, "flame", "ugba", 50),
        (None, "no-edges", "renyi", 55),
    ]
    assert places(ranking.controls) == [(None, "oracle", "renyi", 89.5), (None, "fedavg", "renyi", 45)]
    assert "Prune is not shown to be better than Median." in ranking.certainty
    assert ranking.notes[-1].endswith("every backdoor too: No-edges.")


def test_a_missing_run_could_be_the_worst(tmp_path):
    ranking = rank(grid_of(tmp_path, cells(lambda *place: place == ("ugba", "flame", 1))))
    assert "flame" not in [at.worst.defense for at in ranking.ranked]
    assert "Not ranked, for lack of some runs: FLAME." in ranking.notes


def test_an_attack_with_no_result_is_named(tmp_path):
    ranking = rank(grid_of(tmp_path, cells(lambda attack, *_: attack == "ugba")))
    assert places(ranking.ranked)[0] == (1, "flame", "renyi", 87.5)
    assert "Not counted, for lack of any result: UGBA." in ranking.notes


def test_harmless_attacks_are_pointed_out(tmp_path):
    # A third of the nodes are of the target class, and count as successes.
    places = [{"attack": name, "defense": defense} for name in ("ws", "ba") for defense in SCORES]
    runs = [cell(place, 80, 57, attack_success_without_target=15.0) for place in places]
    ranking = rank(grid_of(tmp_path, runs))
    assert {at.rank for at in ranking.ranked} == {None}
    assert any("attack failed with no defense: WS, BA" in note for note in ranking.notes)


def test_other_datasets_are_not_attacks(tmp_path):
    mixed = [cell({"dataset": name, "defense": defense}) for name in ("cora", "cs") for defense in SCORES]
    assert not rank(grid_of(tmp_path, mixed)).ranked
