"""Runs the app on real Flower processes, all on 127.0.0.1. The first client is poisoned, and the last one dies.

It passes --insecure, which suits only loopback. Flower's programs send telemetry, look for updates and install an app's
dependencies unless the FLWR_ variables below tell them not to.
"""

import argparse
import contextlib
import os
import signal
import socket
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import tomli_w

HOST = "127.0.0.1"
ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "no_proxy": HOST,
    "OMP_NUM_THREADS": "1",
    # Flower starts its own commands by name.
    "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--defense", default="fedtd")
    parser.add_argument("--settings", default="", help='those of the defense, as in "tau=0.6 gamma=2"')
    parser.add_argument("--clients", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dies-in", type=int, default=3, metavar="ROUND", help="0: nobody dies")
    parser.add_argument("--silently", action="store_true", help="its SuperNode dies too, without signing off")
    parser.add_argument("--save-uploads", action="store_true", help="keep what each client sent")
    parser.add_argument("--out", type=Path, default=Path("flower-out"), help="for the models, outcomes and logs")
    return parser.parse_args()


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(command: list[str], log: Path | None = None) -> Iterator[psutil.Popen]:
    with log.open("w") if log else contextlib.nullcontext() as file:
        process = psutil.Popen(command, stdout=file, stderr=file)
    try:
        yield process
    finally:
        stop(process)


def stop(process: psutil.Popen, *, silently: bool = False) -> None:
    """Kills whatever it started, and then asks it to leave or, `silently`, kills it too."""
    if process.poll() is not None:
        return
    children = process.children(recursive=True)
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    process.kill() if silently else process.terminate()
    if psutil.wait_procs([process], timeout=10)[1]:
        process.kill()
        process.wait()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def pause(expected: dict[Path, psutil.Popen]) -> None:
    for log, process in expected.items():
        if process.poll() is not None:
            sys.exit(f"A Flower process ended early: see {log}.")
    time.sleep(0.1)


def main() -> None:
    options = parse_arguments()
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    (out / "outcomes.json").unlink(missing_ok=True)
    link_port, *node_ports = free_ports(1 + options.clients)
    address = f"{HOST}:{link_port}"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))

    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(ENVIRONMENT, FLWR_HOME=str(home))
        connections = {"default": "here", "here": {"address": address, "insecure": True}}
        (home / "config.toml").write_text(tomli_w.dumps({"superlink": connections}))
        config = {name: getattr(options, name) for name in ("defense", "settings", "clients", "rounds")}
        (home / "run.toml").write_text(tomli_w.dumps(config | {"out": str(out), "save-uploads": options.save_uploads}))

        log, local = out / "superlink.log", ["--insecure", "--host", HOST, "--port"]
        processes = {log: stack.enter_context(running(["flower-superlink", *local, str(link_port)], log))}
        while not is_listening(link_port):
            pause(processes)
        for client, port in enumerate(node_ports):
            own = f"partition-id={client} poisoned={'true' if client == 0 else 'false'}"
            command = ["flower-supernode", *local, str(port), "--superlink", address, "--node-config", own]
            log = out / f"client-{client}.log"
            processes[log] = stack.enter_context(running(command, log))

        command = ["flwr", "run", str(Path(__file__).parent), "--stream", "--run-config", str(home / "run.toml")]
        run = stack.enter_context(running(command))
        while run.poll() is None:
            if log in processes and 0 < options.dies_in <= log.read_text().count("Receiving: train message"):
                stop(processes.pop(log), silently=options.silently)
                print(f"Killed client {options.clients - 1} in round {options.dies_in}.", flush=True)
            pause(processes)

    # `flwr run` ends with status 0 even if the app fails.
    if not (out / "outcomes.json").exists():
        sys.exit(f"The run failed: see the logs in {out}.")


if __name__ == "__main__":
    main()
