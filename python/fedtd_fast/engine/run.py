"""One federation, from options to a result."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedtd_fast.config import Config
from fedtd_fast.engine import interrupts, preflight
from fedtd_fast.engine.progress import progress_bar
from fedtd_fast.errors import InputError
from fedtd_fast.storage import files

if TYPE_CHECKING:
    from fedtd_fast.engine.federation import Federation
    from fedtd_fast.evaluation.result import Result

OnRound = Callable[["Federation", dict[str, Any]], object]
SHOWN_SCORES = {"accuracy": "accuracy", "auc": "AUC", "attack_success": "attack success"}


class UnsavedResult(InputError):
    """The run finished, but could not be written. It is in `result`."""

    def __init__(self, message: str, result: "Result") -> None:
        super().__init__(message)
        self.result = result


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped the run. `result` has the rounds that were played, and is saved if there is a folder for it."""

    def __init__(self, result: "Result") -> None:
        super().__init__()
        self.result = result


def run(
    *,
    out: str | os.PathLike[str] | None = None,
    controls: bool = False,
    progress: bool = False,
    on_round: OnRound | None = None,
    keep_updates: bool = False,
    **options: Any,
) -> "Result":
    """Trains one federation. The options are those of `fedtd run`, with underscores.

    `out` is a folder for the result, the config and the model. `controls` also runs no attack, no defense and the
    oracle. `progress` draws a bar on standard error. `on_round(federation, record)` is called after each round, and
    ends the run if it returns True. `keep_updates` is as in `Federation`.

        run(dataset="cora", partition="louvain", clients=100, set={"defense.tau": 0.6}).accuracy
    """
    preflight.check_names(Config.from_options(options))
    controls, progress = switch("controls", controls), switch("progress", progress)
    if on_round is not None and not callable(on_round):
        raise InputError(f"on_round must be a function of the federation and the round's record, but got {on_round!r}.")
    folder = None if out is None else files.writable_folder(out)
    with interrupts.watching() as watch:
        config = preflight.checked_config(options)

        from fedtd_fast.engine.describe import saving_notes
        from fedtd_fast.evaluation.cautions import cautions
        from fedtd_fast.evaluation.controls import run_controls, succeeds
        from fedtd_fast.evaluation.lifespan import beside_controls
        from fedtd_fast.evaluation.verdicts import judge

        play = functools.partial(_play, watch=watch, progress=progress)
        result = play(config, "training", on_round=on_round, keep_updates=switch("keep_updates", keep_updates))
        if folder is not None and result.model_description is not None:
            result.notes += saving_notes(result.model_description)
        # Before the controls too, which take three times as long and may be interrupted.
        _save(result, folder, keep_earlier=True)
        if controls and not watch.seen:

            def control(config: Config, label: str) -> "Result":
                """Of as many rounds as the run."""
                played = play(config, label, on_round=lambda _, record: record["round"] == len(result.history))
                if watch.seen:
                    raise Interrupted(result)
                return played

            without_controls = cautions(result)
            result.controls = run_controls(config, result, control)
            vars(result).update(beside_controls(result))
            if result.kind in ("image", "table"):
                result.success = succeeds(result, result.controls["no_defense"])
            result.verdict = str(judge([result]))
            result.warnings = [text for text in result.warnings if text not in without_controls] + cautions(result)
            _save(result, folder, keep_earlier=False)
        if watch.seen:
            raise Interrupted(result)
    return result


def switch(name: str, value: object) -> bool:
    """The text "false" would otherwise count as true."""
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, without quotes, but got {value!r}.")
    return value


def _play(
    config: Config,
    label: str,
    *,
    watch: interrupts.Interrupts,
    progress: bool,
    on_round: OnRound | None = None,
    keep_updates: bool = False,
) -> "Result":
    """After Ctrl-C it returns what has been played, with `watch.seen` set, unless that is nothing."""
    from fedtd_fast.engine.federation import Federation

    with progress_bar(label, config.rounds, shown=progress) as show:
        watch.deferred = False
        watch.check()
        federation, status = Federation(config, keep_updates=keep_updates), ""
        watch.check()
        watch.deferred = True
        try:
            for record in federation:
                scores = [
                    f"{words} {record[name]:.1f}%"
                    for name, words in SHOWN_SCORES.items()
                    if record.get(name) is not None and name in (record["main_score"], "attack_success")
                ]
                show(record["round"], status := ", ".join(scores) or status)
                if (on_round is not None and _is_true(on_round(federation, record))) or watch.seen:
                    break
        except KeyboardInterrupt:
            watch.seen = True
            if not federation.history:
                raise
        return federation.result()


def _is_true(answer: Any) -> bool:
    """A comparison of tensors may give it. What a callback returns by chance, such as a count of bytes, is not."""
    return (answer.item() if getattr(answer, "shape", None) == () else answer) is True


def _save(result: "Result", folder: Path | None, *, keep_earlier: bool) -> None:
    if folder is not None:
        try:
            result.save(folder, keep_earlier=keep_earlier)
        except InputError as error:
            raise UnsavedResult(str(error), result) from error
