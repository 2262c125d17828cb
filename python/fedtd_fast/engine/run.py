"""One federation, from options to a result."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedtd_fast.config import Config
from fedtd_fast.engine import preflight
from fedtd_fast.engine.progress import progress_bar
from fedtd_fast.errors import InputError
from fedtd_fast.storage import files

if TYPE_CHECKING:
    from fedtd_fast.evaluation.result import Result


class UnsavedResult(InputError):
    """The run finished, but could not be written. It is in `result`."""

    def __init__(self, message: str, result: "Result") -> None:
        super().__init__(message)
        self.result = result


def run(
    *, out: str | os.PathLike[str] | None = None, controls: bool = False, progress: bool = False, **options: Any
) -> "Result":
    """Trains one federation. The options are those of `fedtd run`, with underscores.

    `out` is a folder for the result, the config and the model. `controls` also runs no attack, no defense and the
    oracle. `progress` draws a bar on standard error.

        run(dataset="cora", partition="louvain", clients=100, set={"defense.tau": 0.6}).accuracy
    """
    config = Config.from_options(options)
    controls, progress = switch("controls", controls), switch("progress", progress)
    preflight.check_names(config)
    folder = None if out is None else files.writable_folder(out)

    # Only now, since a misspelt name should not wait for torch.
    from fedtd_fast.engine.describe import saving_notes
    from fedtd_fast.evaluation.cautions import cautions
    from fedtd_fast.evaluation.controls import run_controls, succeeds
    from fedtd_fast.evaluation.verdicts import judge
    from fedtd_fast.importers.federate import implied_options

    preflight.check_settings(config)
    config = Config.from_options(options | implied_options(options))
    result = _play(config, "training", progress=progress)
    if folder is not None and result.model_description is not None:
        result.notes += saving_notes(result.model_description)
    counted = result.warnings
    result.warnings = counted + cautions(result)
    # Before the controls too, which take three times as long and may be interrupted.
    _save(result, folder, keep_earlier=True)
    if controls:
        result.controls = run_controls(config, result, functools.partial(_play, progress=progress))
        if result.kind in ("image", "table"):
            result.success = succeeds(result, result.controls["no_defense"])
        result.verdict = str(judge([result]))
        result.warnings = counted + cautions(result)
        _save(result, folder, keep_earlier=False)
    return result


def switch(name: str, value: object) -> bool:
    """The text "false" would otherwise count as true."""
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, without quotes, but got {value!r}.")
    return value


def _play(config: Config, label: str, *, progress: bool) -> "Result":
    from fedtd_fast.engine.federation import Federation

    with progress_bar(label, config.rounds, shown=progress) as show:
        federation, status = Federation(config), ""
        while not federation.finished:
            record = federation.step()
            if record.get("accuracy") is not None:
                status = f"accuracy {record['accuracy']:.1f}%"
            show(record["round"], status)
        return federation.result()


def _save(result: "Result", folder: Path | None, *, keep_earlier: bool) -> None:
    if folder is not None:
        try:
            result.save(folder, keep_earlier=keep_earlier)
        except InputError as error:
            raise UnsavedResult(str(error), result) from error
