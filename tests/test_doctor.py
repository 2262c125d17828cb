import json

import pytest
import torch

from fedtd_fast import doctor, ops
from fedtd_fast.engine import trial
from fedtd_fast.updates import RowSparseUpdates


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


def _off_by_a_step(sums):
    return sums + 0.01


def _fail(sums):
    raise RuntimeError("CUDA failed in train: out of resources\nand so on")


@pytest.mark.parametrize(
    ("spoil", "fault"), [(None, None), (_off_by_a_step, "an error of"), (_fail, "out of resources)")]
)
def test_auto_takes_a_gpu_only_if_the_trainer_is_right_there(gpu, monkeypatch, spoil, fault):
    right = RowSparseUpdates.weighted_sum
    if spoil:
        monkeypatch.setattr(RowSparseUpdates, "weighted_sum", lambda *arguments: spoil(right(*arguments)))
    monkeypatch.setattr(trial, "trainer_fault", trial.trainer_fault.__wrapped__)
    device, reason = trial.choose_trusted_device("auto")
    assert device == (torch.device("cpu") if fault else gpu)
    assert reason.startswith("found") and (fault in reason if fault else "failed" not in reason)
    assert trial.choose_trusted_device("cuda")[0] == gpu
