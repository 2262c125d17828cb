"""Fails if ptxas gives a kernel more than 256 bytes of stack, or spills registers in the trainer's steps.

Both put values in each thread's slow local memory, and neither needs a GPU to be seen. Arguments name some of the
files in csrc/cuda; by default all are compiled.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "csrc"
MOST_STACK_BYTES = 256
FLAGS = ["-std=c++17", "-arch=sm_90", "--expt-relaxed-constexpr", "-DFEDTD_TARGET=cuda", f"-I{SOURCES}"]
# As in cmake/cuda.cmake.
FUSED_FLAGS = ["--ftz=true", "--prec-div=false", "--prec-sqrt=false"]
# One thread runs it, once for each client.
OUTSIDE_STEPS = "begin_job"


@dataclass
class Function:
    """`stack` includes that of the functions it calls. Only a kernel has `registers`."""

    name: str
    stack: int
    spilled: int
    registers: int | None


def functions_in(report: str) -> list[Function]:
    functions = []
    for text in report.split("Function properties for ")[1:]:
        frame, stores, loads = re.search(r"(\d+) bytes stack frame, (\d+) \D+ stores, (\d+) \D+ loads", text).groups()
        stack = max(map(int, [frame, *re.findall(r"(\d+) bytes cumulative stack size", text)]))
        used = re.search(r"Used (\d+) registers", text)
        functions.append(Function(text.split()[0], stack, max(int(stores), int(loads)), used and int(used[1])))
    return functions


def faults_in(report: str, is_trainer: bool) -> list[str]:
    functions = functions_in(report)
    if not any(function.registers for function in functions):
        return ["ptxas reported no kernel"]
    faults = [f"{f.stack} bytes of stack in {f.name}" for f in functions if f.stack > MOST_STACK_BYTES]
    stepping = [function for function in functions if is_trainer and OUTSIDE_STEPS not in function.name]
    faults += [f"{f.spilled} bytes spilled in {f.name}" for f in stepping if f.spilled]
    return faults + [line for line in report.splitlines() if "cannot be statically determined" in line]


def check(source: Path) -> bool:
    flags = FLAGS + FUSED_FLAGS * (source.stem in ("train", "predict"))
    command = [os.environ.get("CUDACXX", "nvcc"), *flags, "-Xptxas", "-v", "-cubin", "-o", os.devnull, source]
    compiled = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if compiled.returncode:
        print(compiled.stdout)
        return False
    kernels = [function for function in functions_in(compiled.stdout) if function.registers]
    sizes = ", ".join(f"{kernel.registers} registers and {kernel.stack} bytes of stack" for kernel in kernels)
    faults = faults_in(compiled.stdout, is_trainer=source.stem.startswith("train"))
    lines = "\n  ".join([f"{source.name}: {sizes}", *faults])
    print(subprocess.run(["c++filt"], input=lines, capture_output=True, text=True).stdout)
    return not faults


if __name__ == "__main__":
    sources = [SOURCES / "cuda" / name for name in sys.argv[1:]] or sorted(SOURCES.glob("cuda/*.cu"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(not all(list(pool.map(check, sources))))
