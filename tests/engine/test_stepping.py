"""Watching, stepping and stopping a run, and passing its methods as objects."""

import json
import os
import signal
import weakref
from dataclasses import dataclass

import pytest
import torch

from fedtd_fast import Federation, InputError, cli, load_model, run
from fedtd_fast.attacks.own_features import OwnFeatures
from fedtd_fast.defenses.base import Defense
from fedtd_fast.defenses.foolsgold import FoolsGold
from fedtd_fast.defenses.norm_clip import NormClip
from fedtd_fast.engine import summing
from fedtd_fast.ops.fused.buffers import Recycler

SMALL = {"data.nodes": 300, "data.features": 40, "attack": "own-features", "rounds": 4, "device": "cpu"}


def timeless(result):
    history = [{name: value for name, value in record.items() if name != "seconds"} for record in result.history]
    return {name: value for name, value in result.items() if "seconds" not in name} | {"history": history}


@pytest.mark.parametrize("defense", ["fedavg", "fedtd", "norm-clip+flame", "fedtd-guard"])
def test_stepping_gives_the_bits_of_a_run_however_much_is_looked_at(defense):
    federation = Federation(defense=defense, **SMALL)
    for record in federation:
        assert (
            record is federation.history[-1] and len(federation.updates.norms()) == len(federation.participants) == 10
        )
        federation.validate(), federation.result()
    stepped, whole = federation.result(), run(defense=defense, **SMALL)
    torch.testing.assert_close(stepped.model, whole.model, atol=0, rtol=0)
    assert timeless(stepped) == timeless(whole) and not whole.cut_short


def test_on_round_ends_the_run_and_its_controls_at_the_same_round():
    stopped = run(on_round=lambda _, record: record["round"] == 2, controls=True, defense="flame", **SMALL)
    short = run(controls=True, defense="flame", **SMALL | {"rounds": 2})
    assert stopped.cut_short and "cut short after 2 of 4 rounds" in stopped.warnings[0]
    assert (stopped.accuracy, stopped.controls) == (short.accuracy, short.controls)
    assert not run(on_round=lambda *_: 17, **SMALL).cut_short


def test_updates_that_were_added_up_are_not_passed_off_as_rows(monkeypatch):
    monkeypatch.setattr(summing, "MOST_HELD", 0)
    folded, kept = (Federation(defense="fedavg", keep_updates=keep, **SMALL) for keep in (False, True))
    folded.step(), kept.step()
    assert len(kept.updates) == 10
    with pytest.raises(InputError, match="keep_updates=True"):
        folded.updates.norms()


def test_logged_numbers_reach_the_record():
    @dataclass
    class Logging(Defense):
        def aggregate(self, round):
            for value in (1, torch.tensor(3.0)):
                self.log("twice", value)
            self.log("round", round.number), self.log("undefined", float("nan"))
            return super().aggregate(round)

    @dataclass
    class Telling(OwnFeatures):
        def poison(self, round, model):
            self.log("round", -round)
            return super().poison(round, model)

    saved = json.loads(run(**SMALL | {"defense": Logging, "attack": Telling}).to_json())
    assert saved["history"][2]["logged"] == {"twice": 2, "logging.round": 3, "attack.round": -3, "undefined": None}


def test_objects_are_their_names_with_settings_and_serve_again():
    objects = {"defense": [NormClip(bound=0.2), FoolsGold()], "attack": OwnFeatures(target=2)}
    named = {"defense": "norm-clip+foolsgold", "defense.norm-clip.bound": 0.2, "attack.target": 2}
    first, again, expected = (run(**SMALL | options) for options in (objects, objects, named))
    assert timeless(first) == timeless(again) == timeless(expected)
    assert Federation(**SMALL | objects | {"attack.target": 1}).attack.target == 1 != objects["attack"].target


@dataclass
class Interrupting(Defense):
    """Presses Ctrl-C in round 3, perhaps in a finalizer, where Python swallows an exception."""

    presses: int = 1
    in_finalizer: bool = False

    def aggregate(self, round):
        for _ in range(self.presses * (round.number == 3)):
            if self.in_finalizer:
                weakref.finalize(Defense(), signal.raise_signal, signal.SIGINT)
            else:
                signal.raise_signal(signal.SIGINT)
        return super().aggregate(round)


@pytest.fixture
def ctrl_c():
    """A test run in the background would ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize(("presses", "in_finalizer", "rounds"), [(1, False, 3), (1, True, 3), (2, False, 2)])
def test_ctrl_c_saves_the_rounds_that_were_played(ctrl_c, tmp_path, presses, in_finalizer, rounds):
    with pytest.raises(KeyboardInterrupt) as stop:
        run(defense=Interrupting(presses, in_finalizer), out=tmp_path, controls=True, **SMALL)
    saved, short = (
        json.loads((tmp_path / "result.json").read_text()),
        run(defense="fedavg", **SMALL | {"rounds": rounds}),
    )
    assert saved["cut_short"] and len(saved["history"]) == rounds and saved["accuracy"] == short.accuracy
    torch.testing.assert_close(stop.value.result.model, short.model)
    assert load_model(tmp_path).class_names == short.class_names


def test_the_command_then_exits_with_130(ctrl_c, tmp_path, capsys):
    settings = [word for name in ("data.nodes", "data.features") for word in ("--set", f"{name}={SMALL[name]}")]
    with pytest.raises(SystemExit) as exited:
        cli.main(
            [
                "run",
                "--attack",
                "none",
                "--defense",
                f"{__file__}:Interrupting",
                "--out",
                os.fspath(tmp_path),
                *settings,
            ]
        )
    assert exited.value.code == 130 and "Stopped after round 3. Saved to" in capsys.readouterr().err


def test_memory_is_lent_again_only_once_it_is_free():
    recycler, cpu = Recycler(), torch.device("cpu")
    first = recycler.empty(1000, device=cpu)
    part, place = first[10:], first.data_ptr()
    del first
    second = recycler.empty(1000, device=cpu)
    assert second.data_ptr() != place
    del part
    assert recycler.empty(500, device=cpu).data_ptr() == place


def test_a_federation_stepped_past_its_rounds_says_that_its_config_does_not_repeat_it():
    federation = Federation(defense="fedavg", **SMALL | {"rounds": 1})
    federation.step(), federation.step()
    assert any("does not repeat it" in text for text in federation.result().warnings)


def test_an_attack_that_returns_a_matrix_for_its_updates_is_told_so():
    class Mine(OwnFeatures):
        def tamper(self, round, model, updates, mine):
            return updates.columns(0, len(model))

    with pytest.raises(InputError, match=r"Mine\.tamper must return updates"):
        Federation(defense="fedavg", **SMALL | {"attack": Mine}).step()
