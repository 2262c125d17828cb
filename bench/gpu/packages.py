"""Names the packages that the GPU check lacks, and installs them from wheels that were carried to the machine.

python bench/gpu/packages.py check [PACKAGE ...]    these, and all that fedtd-fast depends on
python bench/gpu/packages.py install FOLDER
"""

import importlib
import importlib.machinery
import importlib.metadata
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Apart from the machine's own packages, which stay as they are.
CARRIED = ROOT / "build" / "gpu" / "packages"
FOR_TESTS = ("hypothesis", "pytest-benchmark", "pytest-xdist")
# Where a package's module has another name.
MODULES = {
    "cupy-cuda13x": "cupy",
    "pillow": "PIL",
    "pytest-xdist": "xdist",
    "scikit-learn": "sklearn",
    "scikit-network": "sknetwork",
}
ADVICE = """With a network, run `make gpu-check`. Without one, fetch the wheels on another machine:

    pip download --dest wheels --only-binary :all: --python-version {python} \\
        --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 {names}

Bring that folder here, less any package that this machine has, and add `--wheels wheels` to the check."""


def dependencies() -> list[str]:
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [re.split(r"[^\w.-]", requirement)[0] for requirement in requirements]


def faults(names: list[str]) -> dict[str, str]:
    """Why each package that cannot be imported fails. That may be for lack of another."""
    found = {}
    for name in names:
        try:
            importlib.import_module(MODULES.get(name, name.replace("-", "_")))
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}"
    return found


def check(names: list[str]) -> int:
    if found := faults(names):
        print("These packages cannot be imported:", *(f"    {name} ({why})" for name, why in found.items()), sep="\n")
        print(ADVICE.format(python="{}.{}".format(*sys.version_info), names=" ".join(found)))
    return int(bool(found))


def install(folder: Path) -> int:
    """Only the wheels of packages that are not there yet."""
    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        sys.exit(f"{folder} holds no wheels.")
    needed = [wheel for wheel in wheels if not any(importlib.metadata.distributions(name=wheel.name.split("-")[0]))]
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--disable-pip-version-check"]
    return subprocess.run([*pip, "--upgrade", "--target", CARRIED, *needed]).returncode if needed else 0


def folder_of(package: str) -> Path:
    spec = importlib.machinery.PathFinder.find_spec(package, [str(CARRIED), *sys.path])
    assert spec and spec.origin
    return Path(spec.origin).parent


if __name__ == "__main__":
    action, *words = sys.argv[1:]
    sys.exit(install(Path(*words)) if action == "install" else check([*dependencies(), *words]))
