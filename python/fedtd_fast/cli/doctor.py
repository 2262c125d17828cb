"""`fedtd doctor`."""

import json
from collections.abc import Mapping
from typing import Any

import typer

from fedtd_fast.cli.options import Json


def command(as_json: Json = False) -> None:
    """Show versions and hardware, and check the kernels."""
    from fedtd_fast.doctor import diagnose

    findings = diagnose()
    if as_json:
        print(json.dumps(findings))
    else:
        _print(findings)
    raise typer.Exit(0 if findings["passed"] else 1)


def _print(findings: Mapping[str, Any]) -> None:
    from fedtd_fast.cli.printing import print_table, say

    machine = [
        ("instruction set", f"{findings['instruction_set']} (usable: {', '.join(findings['instruction_sets'])})"),
        ("threads", findings["threads"]),
        ("CUDA kernels", "built" if findings["cuda_built"] else "not built"),
        ("GPUs", ", ".join(findings["gpus"]) or "none"),
        ("default device", f"{findings['device']} ({findings['device_reason']})"),
    ]
    print_table([(name, version or "not installed") for name, version in findings["versions"].items()] + machine)
    say()
    print_table(map(_row, findings["checks"]), ["kernel", "device", "error", "tolerance", "verdict"])
    say()
    if findings["passed"]:
        say("Every kernel matches its reference.", "green")
    else:
        say("Some kernels do not match their references: do not trust results from this installation.", "red")


def _row(check: Mapping[str, Any]) -> list[str]:
    error = "-" if check["error"] is None else f"{check['error']:.1e}"
    verdict = "ok" if check["passed"] else f"FAILED {check['failure'] or ''}"
    return [check["kernel"], check["device"], error, f"{check['tolerance']:.0e}", verdict]
