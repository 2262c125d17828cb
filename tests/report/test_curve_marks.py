"""Curves mark the rounds in which attackers join and leave."""

from fedtd_fast import run_study
from fedtd_fast.report.build import write_report

STUDY = """
rounds = 4
eval_every = 1
local_epochs = 1
device = "cpu"
attack = "own-features"
defense = "fedavg"
set = { data.nodes = 200, attack.first_round = 2 }
"""


def test_only_rounds_in_the_middle_of_a_run_are_marked(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    for last_round, leaves in ((3, True), (4, False)):
        run_study(tmp_path / "study.toml", tmp_path, set={"attack.last_round": last_round}, workers=0)
        drawn = next(write_report(tmp_path).parent.glob("report/curves-*.svg")).read_text()
        assert "attackers join" in drawn and ("attackers leave" in drawn) == leaves
