"""Builds for this machine's GPU, then tests, sanitizes and times the kernels, and adds what it sees to one file.

    python bench/gpu/check.py                  every stage
    python bench/gpu/check.py tests -k median  one stage, and in it only the tests that pytest's -k selects

It uses no network, and builds again only if the sources have changed. Each line goes to the file as it is printed, so a
stage that is stopped keeps its results. `make gpu-check` first installs what it needs.
"""

import argparse
import hashlib
import os
import re
import shutil
import signal
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from bench.gpu import packages  # noqa: E402
from bench.gpu.report import Command, Report  # noqa: E402

BUILD = ROOT / "build" / "gpu"
# Each benchmark's stage is its file, bench/gpu/test_STAGE.py.
BENCHMARKS = ("rounds", "with_cuda_graph", "kernels", "million")
STAGES = ("build", "tests", "memcheck", "races", *BENCHMARKS)
PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-p", "bench.gpu.report"]
PYTEST += ["-rfEs", "--disable-warnings"]
# Without this, a machine with no usable GPU would skip every test, and pass.
TRIAL_KERNEL = "import sys; from fedtd_fast.ops import devices; sys.exit(devices.cuda_obstacle())"


def tool(name: str) -> str:
    """From beside this Python, as in a virtual environment, from the PATH, or from the CUDA toolkit's usual folder."""
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return shutil.which(name, path=os.pathsep.join(folders)) or name


def build_commands(rehearses: bool) -> list[Command]:
    options = {
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": packages.folder_of("pybind11") / "share" / "cmake" / "pybind11",
        "CMAKE_MAKE_PROGRAM": tool("ninja"),
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": ROOT / "python" / "fedtd_fast",
        "FEDTD_INSTRUCTION_SETS": "native",
        "FEDTD_CUDA": "OFF" if rehearses else "ON",
        "FEDTD_SHIM": "ON" if rehearses else "OFF",
    }
    if not rehearses:
        options |= {
            "CMAKE_CUDA_COMPILER": os.environ.get("CUDACXX") or tool("nvcc"),
            "CMAKE_CUDA_ARCHITECTURES": os.environ.get("CUDAARCHS") or "native",
            # Line numbers for the sanitizer, and each kernel's registers and stack for the report.
            "CMAKE_CUDA_FLAGS": "-lineinfo -Xptxas -v",
        }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    return [
        Command("configure", [tool("cmake"), "-S", ".", "-B", str(BUILD), "-G", "Ninja", *defines]),
        Command("build", [tool("cmake"), "--build", str(BUILD)]),
    ]


def build_digest(commands: list[Command]) -> str:
    """Of the options, the sources and the extension. Not of their times, which a fresh copy of the tree changes."""
    patterns = ("CMakeLists.txt", "cmake/*", "csrc/**/*.*", "tests/shim/*.[ch]*", "python/fedtd_fast/_native*.so")
    digest = hashlib.sha256(repr(commands).encode())
    for file in sorted(file for pattern in patterns for file in ROOT.glob(pattern)):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def build(report: Report, commands: list[Command]) -> bool:
    stamp = BUILD / "built.sha256"
    if stamp.exists() and stamp.read_text() == build_digest(commands):
        report.write("==== build: unchanged, so used again\n")
    elif all(map(report.run, commands)):
        stamp.write_text(build_digest(commands))
    else:
        return False
    return True


def files_with_gpu_tests() -> list[str]:
    """Only these are imported, because others need packages that have nothing to do with the GPU."""
    takes_fixture = re.compile(r"^def test_\w+\([^)]*\b(device|gpu|cuda_sources)\b", re.MULTILINE)
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(file.relative_to(ROOT)) for file in files if takes_fixture.search(file.read_text())]


def stage_commands(stage: str, selection: list[str], rehearses: bool) -> list[Command]:
    def tests(marks: str) -> list[str]:
        workers = min(8, len(os.sched_getaffinity(0)) // 2)  # Each spends most of its time on the host.
        options = ["--numprocesses", str(workers)] * (workers > 1) + ["--mock-gpu"] * rehearses
        return [*PYTEST, "-m", marks, *options, "--durations", "5", *selection, *files_with_gpu_tests()]

    def sanitized(kind: str, options: list[str], words: list[str]) -> Command:
        flags = ["--tool", kind, "--error-exitcode", "1", "--print-limit", "10", "--report-api-errors", "no"]
        sanitizer = [tool("compute-sanitizer"), *flags, "--target-processes", "all", *options]
        # Inside the blocks that torch's allocator keeps, a stray access would go unseen.
        return Command(kind, [*sanitizer, *words], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    ours, doctor = ["--kernel-name", "kns=fedtd"], [sys.executable, "-m", "fedtd_fast", "doctor"]
    if stage in BENCHMARKS:
        options = ["--benchmark-columns", "min,median", *["--rehearse"] * rehearses, *selection]
        return [Command(stage, [*PYTEST, *options, f"bench/gpu/test_{stage}.py"])]
    if stage == "tests":
        return [Command(stage, tests("gpu"))]
    if stage == "build" or rehearses:
        return []
    if stage == "memcheck":
        return [sanitized(stage, ours, tests("gpu and native"))]
    # Initcheck has to see what torch's kernels write.
    return [
        sanitized("racecheck", ours, doctor),
        sanitized("synccheck", ours, doctor),
        sanitized("initcheck", [], doctor),
    ]


def prepare(report: Report, wheels: Path | None, rehearses: bool) -> bool:
    """Whatever can fail quickly comes before the build."""
    script = [sys.executable, packages.__file__]
    before = [Command("wheels", [*script, "install", str(wheels.resolve())])] if wheels else []
    before.append(
        Command(
            "imports",
            [*script, "check", "pybind11", "pytest", *packages.FOR_TESTS, *["cupy-cuda13x"] * (not rehearses)],
        )
    )
    before += [Command(name, [tool(name), "--version"]) for name in ("cmake", "ninja")]
    before += [] if rehearses else [Command("machine", [tool("nvidia-smi")])]
    # Not lazily: one run should name all that is missing.
    if not all([report.run(command) for command in before]):  # noqa: C419
        return False
    if not build(report, build_commands(rehearses)):
        return False
    return rehearses or report.run(Command("trial kernel", [sys.executable, "-c", TRIAL_KERNEL]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"some of {', '.join(STAGES)}; by default all")
    parser.add_argument("-k", metavar="EXPRESSION", help="only the tests and benchmarks whose names match")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.txt"), help="the file to add to (gpu-check.txt)")
    parser.add_argument("--minutes", type=float, default=9, help="stop any one command after this long (9)")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="take the packages that are missing from there")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU: the mock one, and small benchmarks")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"unknown stage {', '.join(sorted(unknown))}: choose from {', '.join(STAGES)}")
    selection = ["-k", arguments.k] if arguments.k else []

    path = filter(None, [str(ROOT / "python"), str(packages.CARRIED), os.environ.get("PYTHONPATH")])
    environment = {"PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1", "COLUMNS": "160"}
    report = Report(arguments.output, 60 * arguments.minutes, ROOT, environment)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the running command ends too.
    if prepare(report, arguments.wheels, arguments.rehearse):
        for stage in arguments.stages or STAGES:
            for command in stage_commands(stage, selection, arguments.rehearse):
                report.run(command)
    report.write(f"==== summary\n{report.summary()}")
    print(f"The whole output is in {arguments.output}.")
    return int(not report.all_passed)


if __name__ == "__main__":
    sys.exit(main())
