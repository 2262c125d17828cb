"""The example on a real SuperLink and SuperNodes, in namespaces that have only loopback and keep no process alive."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation
from fedtd_fast.engine.server import Upload
from fedtd_fast.updates import DenseUpdates

EXAMPLE = Path(__file__).parents[2] / "examples/flower"
NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED = [*NAMESPACES, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# The namespace's first process, which therefore sees every socket and inherits every orphan.
WATCHER = """
import subprocess, sys, time
import psutil

example, listening = subprocess.Popen([sys.executable, *sys.argv[1:]]), set()
while example.poll() is None:
    listening |= {link.laddr for link in psutil.net_connections() if link.status == psutil.CONN_LISTEN}
    time.sleep(1)
assert example.returncode == 0
assert len(listening) >= 4 and {address.ip for address in listening} == {"127.0.0.1"}, listening
left = [each.cmdline() for each in psutil.process_iter() if each.pid != 1 and each.status() != psutil.STATUS_ZOMBIE]
assert not left, left
"""
# Between the poisoned client's likeness to the others, up to 0.66, and theirs to each other, 0.84.
TAU = 0.75


def test_it_finishes_with_the_simulators_aggregate_though_one_client_poisons_and_one_dies(tmp_path, monkeypatch):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    options = f"--clients 3 --rounds 2 --dies-in 2 --settings tau={TAU} --save-uploads --out".split()
    command = [*ISOLATED, sys.executable, "-c", WATCHER, EXAMPLE / "run_locally.py", *options, tmp_path]
    finished = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout

    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    first, second = outcomes["rounds"]
    (dead,) = second["left_out"]
    assert f"left out node {dead}" in finished.stdout
    assert (len(first["judged"]), len(second["judged"])) == (3, 2)
    assert len(set(first["weights"].values())) > 1, "with equal weights, a plain mean would pass too"

    monkeypatch.syspath_prepend(EXAMPLE)
    from defended_app.task import CLASSES, FEATURES, Net

    module = Net()
    module.load_state_dict(load_file(tmp_path / "model-0.safetensors"))
    data = {"data.nodes": 100, "data.features": FEATURES, "data.classes": CLASSES}
    options = {"clients": 3, "attack": "none", "model": module, "defense.tau": TAU, "device": "cpu"}
    federation = Federation(Config.from_options(data | options))
    for round in (1, 2):
        files = {outcomes["numbers"][path.stem]: path for path in (tmp_path / f"round-{round}").iterdir()}
        sent = [load_file(files[number]) for number in sorted(files)]
        models = torch.stack(
            [torch.cat([own[name].flatten() for name, _ in module.named_parameters()]) for own in sent]
        )
        reports = {name: torch.stack([own[name] for own in sent]) for name in ("estimate", "homophily")}
        upload = Upload(
            torch.tensor(sorted(files)), torch.ones(len(sent)), DenseUpdates(models - federation.model), reports
        )
        federation.model = federation.server.step(round, federation.model, upload).model
        theirs = load_file(tmp_path / f"model-{round}.safetensors")
        torch.testing.assert_close(theirs, federation.task.export(federation.model), rtol=0, atol=0)
