"""Builds for this machine's GPU, then tests, sanitizes and times the kernels, and writes one file to send us.

    python bench/gpu/check.py                  everything
    python bench/gpu/check.py tests -k median  one stage, and in it only the tests that pytest's -k selects

It installs nothing and uses no network. `make gpu-check` first installs what it needs.
"""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STAGES = ("tests", "sanitizer", "rounds", "kernels")
CORES = len(os.sched_getaffinity(0))
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-rfEs", "--disable-warnings"]
NOTHING_SELECTED = 5  # pytest's exit status
# Of one command's output. The middle of a longer one is left out.
MOST_CHARACTERS = 200_000


@dataclass
class Command:
    """`share` is the most that it may take of the whole time allowed, so that one hang leaves time for the rest."""

    name: str
    words: list[str]
    share: float = 1.0
    environment: dict[str, str] = field(default_factory=dict)


class Session:
    """Runs commands against one deadline, and adds each one's output to the report as soon as it ends."""

    def __init__(self, report: Path, seconds: float) -> None:
        self._report, self._seconds, self._deadline = report, seconds, time.monotonic() + seconds
        self.verdicts: list[tuple[str, str, float]] = []
        report.write_text("")

    def together(self, commands: list[Command]) -> bool:
        with ThreadPoolExecutor(max(1, len(commands))) as pool:
            return all(list(pool.map(self.run, commands)))

    def run(self, command: Command) -> bool:
        started = time.monotonic()
        verdict, output = _execute(command, min(self._deadline - started, command.share * self._seconds))
        if len(output) > MOST_CHARACTERS:
            output = f"{output[: MOST_CHARACTERS // 2]}\n[...]\n{output[-MOST_CHARACTERS // 2 :]}"
        self.verdicts.append((command.name, verdict, time.monotonic() - started))
        self.write(f"==== {command.name}: {verdict}\n$ {shlex.join(command.words)}\n{output}\n")
        print(f"{command.name}: {verdict}", flush=True)
        return verdict == "passed"

    def write(self, text: str) -> None:
        with self._report.open("a") as file:
            file.write(text)


def _execute(command: Command, seconds: float) -> tuple[str, str]:
    if seconds <= 0:
        return "OUT OF TIME", ""
    path = os.pathsep.join(filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1", "COLUMNS": "160"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                command.words,
                cwd=ROOT,
                env=environment | command.environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        except FileNotFoundError:
            return "NOT INSTALLED", ""
        try:
            status = process.wait(seconds)
            verdict = {0: "passed", NOTHING_SELECTED: "no test selected"}.get(status, f"FAILED with status {status}")
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Workers left on the GPU would disturb the timings.
        process.wait()
        log.seek(0)
        return verdict, log.read()


def _tool(name: str) -> str:
    """From beside this Python, as in a virtual environment, from the PATH, or from the CUDA toolkit's usual folder."""
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return shutil.which(name, path=os.pathsep.join(folders)) or name


def build_commands() -> list[Command]:
    import pybind11

    options = {
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
        "CMAKE_MAKE_PROGRAM": _tool("ninja"),
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": ROOT / "python" / "fedtd_fast",
        "CMAKE_CUDA_COMPILER": os.environ.get("CUDACXX") or _tool("nvcc"),
        "CMAKE_CUDA_ARCHITECTURES": os.environ.get("CUDAARCHS") or "native",
        # Line numbers for the sanitizer, and each kernel's registers and stack for the report.
        "CMAKE_CUDA_FLAGS": "-lineinfo -Xptxas -v",
        "FEDTD_CUDA": "ON",
        "FEDTD_INSTRUCTION_SETS": "native",
    }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    return [
        Command("configure", [_tool("cmake"), "-S", ".", "-B", "build/gpu", "-G", "Ninja", *defines]),
        Command("build", [_tool("cmake"), "--build", "build/gpu"]),
    ]


def files_with_gpu_tests() -> list[str]:
    """Only these are imported, because others need packages that have nothing to do with the GPU."""
    takes_fixture = re.compile(r"^def test_\w+\([^)]*\b(device|gpu)\b", re.MULTILINE)
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(file.relative_to(ROOT)) for file in files if takes_fixture.search(file.read_text())]


def test_commands(stages: list[str], selection: list[str]) -> list[Command]:
    """All run at once: each spends most of its time on the host."""

    def pytest(marks: str, files: list[str], share_of_cores: float) -> list[str]:
        workers = max(1, min(8, int(CORES * share_of_cores)))
        return [*PYTEST, "-m", marks, "--numprocesses", str(workers), "--durations", "5", *selection, *files]

    def sanitized(tool: str, options: list[str], words: list[str]) -> Command:
        flags = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "10", "--report-api-errors", "no"]
        sanitizer = [_tool("compute-sanitizer"), *flags, "--target-processes", "all", *options]
        # Inside the blocks that torch's allocator keeps, a stray access would go unseen.
        return Command(tool, [*sanitizer, *words], 0.35, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    files, ours, commands = files_with_gpu_tests(), ["--kernel-name", "kns=fedtd"], []
    if "tests" in stages:
        commands.append(Command("tests", pytest("gpu", files, 0.5), 0.35))
    if "sanitizer" in stages:
        doctor = [sys.executable, "-m", "fedtd_fast", "doctor"]
        commands += [
            sanitized("memcheck", ours, pytest("gpu and native", files, 0.35)),
            sanitized("racecheck", ours, doctor),
            sanitized("synccheck", ours, doctor),
            sanitized("initcheck", [], doctor),  # It has to see what torch's kernels write.
        ]
    return commands


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"some of {', '.join(STAGES)}; by default all")
    parser.add_argument("-k", metavar="EXPRESSION", help="only the tests and benchmarks whose names match")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.txt"), help="the report (gpu-check.txt)")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop what is unfinished after this long (9.5)")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"unknown stage {', '.join(sorted(unknown))}: choose from {', '.join(STAGES)}")
    stages, selection = arguments.stages or list(STAGES), ["-k", arguments.k] if arguments.k else []

    session = Session(arguments.output, 60 * arguments.minutes)
    # Without this, a machine with no usable GPU would skip every test, and pass.
    probe = (
        "from fedtd_fast.ops import devices; import sys, torch; print(torch.__version__); "
        "sys.exit(devices.cuda_obstacle())"
    )
    preparation = [
        Command("machine", [_tool("nvidia-smi")]),
        *build_commands(),
        Command("trial kernel", [sys.executable, "-c", probe]),
    ]
    if all(session.run(command) for command in preparation):
        session.together(test_commands(stages, selection))
        for stage in (stage for stage in stages if stage in ("rounds", "kernels")):
            benchmarks = [*PYTEST, "--benchmark-columns", "min,median", *selection, f"bench/gpu/test_{stage}.py"]
            session.run(Command(stage, benchmarks, 0.35))

    summary = "".join(f"{name:14}{seconds:5.0f} s  {verdict}\n" for name, verdict, seconds in session.verdicts)
    session.write(f"==== summary\n{summary}")
    print(f"\n{summary}\nThe whole output is in {arguments.output}.")
    return int(any(verdict not in ("passed", "no test selected") for _, verdict, _ in session.verdicts))


if __name__ == "__main__":
    sys.exit(main())
