import json

import pytest
import torch

from fedtd_fast import doctor, ops


def test_every_kernel_passes(device):
    checks = doctor.check_kernels([device])
    assert {"clustering", "pagerank", "pairwise_cosine", "dct2"} < {check["kernel"] for check in checks}
    assert [check for check in checks if not check["passed"]] == []


def _crash(graphs):
    raise RuntimeError("the launch failed")


@pytest.mark.parametrize(
    ("broken", "failure"),
    [
        (lambda graphs: ops.reference.pagerank(graphs) * 1.001, None),
        (lambda graphs: ops.reference.pagerank(graphs) * torch.nan, "the result is not finite"),
        (_crash, "the launch failed"),
    ],
)
def test_a_broken_kernel_is_named(monkeypatch, broken, failure):
    monkeypatch.setattr(ops, "pagerank", broken)
    diagnosis = json.loads(json.dumps(doctor.diagnose(), allow_nan=False))
    assert not diagnosis["passed"]
    assert {(check["kernel"], check["failure"]) for check in diagnosis["checks"] if not check["passed"]} == {
        ("pagerank", failure)
    }
