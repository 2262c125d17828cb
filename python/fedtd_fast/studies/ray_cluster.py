"""Ray as an executor: joining or starting a cluster, and playing cells as its tasks."""

import logging
import os
import site
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedtd_fast.errors import InputError

# Ray listens on loopback only when it takes clusters to be unsupported, which it reads as it is imported.
LOCAL_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@dataclass(frozen=True)
class Surroundings:
    """The study's working directory and home, which relative paths and the cache depend on."""

    directory: str
    home: str | None

    def enter(self) -> None:
        with suppress(OSError):
            os.chdir(self.directory)
        if self.home:
            os.environ.update(HOME=self.home, USERPROFILE=self.home)


@dataclass(frozen=True)
class Cluster:
    """`slots` workers fit, each asking for `resources` and with `memory` bytes to itself."""

    slots: int
    resources: dict[str, int]
    memory: int
    surroundings: Surroundings


@contextmanager
def cluster(address: str | None, workers: int, threads: int, *, gpus: bool) -> Iterator[Cluster]:
    """Uses the caller's connection, or joins `address`, or starts room for `workers` on this machine."""
    with ExitStack() as stack:
        home = None if address else os.path.expanduser("~")
        with _environment({} if address else LOCAL_ONLY):
            ray = _import_ray()
            if ray.is_initialized():
                home = None
            elif address:
                stack.callback(ray.shutdown)
                _join(ray, address)
            else:
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
                stack.callback(ray.shutdown)
                _start(ray, workers * threads, Path(scratch))
        yield _survey(ray, threads, gpus, Surroundings(os.getcwd(), home))


def deaths() -> tuple[type[BaseException], ...]:
    errors = _import_ray().exceptions
    lost = errors.WorkerCrashedError, errors.RayActorError, errors.NodeDiedError, errors.ObjectLostError
    return (*lost, errors.OutOfMemoryError)


class RayWorker:
    """Room for one task at a time. Ray keeps the processes alive between tasks."""

    def __init__(self, cluster: Cluster) -> None:
        self.deaths = deaths()
        self._surroundings = cluster.surroundings
        self._remote = _import_ray().remote(max_retries=0, max_calls=0, **cluster.resources)(_call)
        self._task: Any = None

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def pass_on(task: Future[Any]) -> None:
            self._task = None
            outcome = task.exception() or task.result()
            (future.set_exception if isinstance(outcome, BaseException) else future.set_result)(outcome)

        self._task = self._remote.remote(self._surroundings, function, *arguments)
        self._task.future().add_done_callback(pass_on)
        return future

    def close(self) -> None:
        if (task := self._task) is not None:
            _import_ray().cancel(task, force=True)


def _call(surroundings: Surroundings, function: Callable[..., Any], *arguments: Any) -> Any:
    """A user's mistake travels as a value, because Ray would wrap it in a traceback."""
    surroundings.enter()
    try:
        return function(*arguments)
    except InputError as error:
        return error


def _import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise InputError("the Ray executor needs Ray: pip install 'fedtd-fast[ray]'.") from error
    return ray


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error


def _start(ray: Any, cores: int, scratch: Path) -> None:
    # With usage statistics and the dashboard off, Ray still asks the clouds' metadata servers where it is running,
    # unless it finds this file in its home.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    with _environment({"HOME": str(scratch), "USERPROFILE": str(scratch), "PYTHONUSERBASE": site.getuserbase()}):
        ray.init("local", num_cpus=cores, include_dashboard=False, logging_level=logging.WARNING)


def _survey(ray: Any, threads: int, gpus: bool, surroundings: Surroundings) -> Cluster:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= threads]
    if not nodes:
        raise InputError(f"no machine of the Ray cluster offers {threads} core(s). Lower `--threads`, or add one.")
    if gpus := gpus and any(node.get("GPU") for node in nodes):
        nodes = [node for node in nodes if node.get("GPU")]
    slots = [int(min(node["CPU"] // threads, node["GPU"] if gpus else node["CPU"])) for node in nodes]
    memory = min(int(node["memory"]) // count for node, count in zip(nodes, slots, strict=True))
    return Cluster(sum(slots), {"num_cpus": threads, "num_gpus": int(gpus)}, memory, surroundings)


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
