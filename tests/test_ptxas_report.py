"""CI's reader of ptxas's report, on lines as nvcc 13.0 prints them."""

import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / ".ci" / "ptxas_report.py"
pytestmark = pytest.mark.skipif(not SCRIPT.exists(), reason="an sdist has no .ci")
REPORT = """\
ptxas info    : Compiling entry function 'kernel' for 'sm_90'
ptxas info    : Function properties for kernel
    16 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 80 registers, used 1 barriers, {stack} bytes cumulative stack size, 128 bytes smem
ptxas info    : Function properties for phase
    0 bytes stack frame, {spilled} bytes spill stores, {spilled} bytes spill loads
"""


@pytest.mark.parametrize(
    ("report", "is_trainer", "faults"),
    [
        (REPORT.format(stack=256, spilled=0), True, []),
        (REPORT.format(stack=264, spilled=0), False, ["264 bytes of stack in kernel"]),
        (REPORT.format(stack=16, spilled=8), True, ["8 bytes spilled in phase"]),
        (REPORT.format(stack=16, spilled=8), False, []),
        ("a format that it does not know", False, ["ptxas reported no kernel"]),
    ],
)
def test_faults(report, is_trainer, faults):
    assert runpy.run_path(str(SCRIPT))["faults_in"](report, is_trainer) == faults
