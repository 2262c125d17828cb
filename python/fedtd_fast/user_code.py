"""The user's own attacks, defenses and models: importing them, and finding the files that they are made of."""

import ast
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import secrets
import site
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from fedtd_fast.storage import fingerprints

# The running script, as its own process and a study's workers know it.
SCRIPT = ("__main__", "__mp_main__")
# Each of the user's modules that has been imported, with its file and that file's fingerprint at the time.
_imported: dict[str, tuple[Path, str]] = {}
# The folders of the user's files, the latest first.
_folders: list[str] = []
# Classes and objects that no other process could import, each under a made-up module.
_kept: dict[str, SimpleNamespace] = {}
KEPT = "<object "


def module_name(source: str) -> str:
    """What `file.py`, or a module's name, is imported as."""
    if not source.endswith(".py"):
        return source
    # Files in two folders may have one name.
    return f"fedtd_user_{Path(source).stem}_{zlib.crc32(bytes(Path(source).resolve())):x}"


def keep(value: Any, name: str) -> str:
    """A `module:name` that finds the value in this process. It is new each time, since the value may have changed."""
    _kept[source := f"{KEPT}{secrets.token_hex(4)}>"] = SimpleNamespace(**{name: value})
    return f"{source}:{name}"


def load(source: str) -> ModuleType | SimpleNamespace:
    """Imports `file.py` or a module as it is on disk now, with the user's modules that it imports."""
    if source in _kept:
        return _kept[source]
    if source.endswith(".py"):
        _search_also(str(Path(source).absolute().parent))
    _forget_if_edited()
    module = _run_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    for name, path in files_of(module).items():
        if name not in _imported and name not in (*SCRIPT, module_name(str(path))):
            _imported[name] = path, fingerprints.of_files([path])
    return module


def fingerprint(module: ModuleType) -> str:
    return "".join(sorted(fingerprints.of_files([path]) for path in files_of(module).values()))


def files_of(module: ModuleType) -> dict[str, Path]:
    """By module: its own file, and the user's files that it imports at any depth, even inside a function.

    Installed libraries are not the user's, except for the one that holds the module itself.
    """
    if not getattr(module, "__file__", None):
        return {}
    found, home = {module.__name__: Path(str(module.__file__))}, module.__name__.partition(".")[0]
    waiting, tried = [*_imports(module.__name__, found[module.__name__]), *_holders(module)], {module.__name__}
    while waiting:
        if (name := waiting.pop()) in tried:
            continue
        tried.add(name)
        top = name.partition(".")[0]
        if top != "fedtd_fast" and (top == home or not _is_installed(top)) and (path := _file_of(name)):
            found[name] = path
            waiting += [*_imports(name, path), name.rpartition(".")[0] or name]
    return found


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(module_name(str(path)), path)
    assert spec is not None
    # Dataclasses look their module up while they are being defined.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not through the loader, whose cached bytecode misses an edit within one second that keeps the file's size.
    exec(compile(path.read_bytes(), str(spec.origin), "exec", dont_inherit=True), vars(module))
    return module


def _search_also(folder: str) -> None:
    """Lets a file import those beside it. They come after the libraries, so that they hide none."""
    others = [entry for entry in sys.path if entry not in _folders]
    _folders[:] = [entry for entry in dict.fromkeys([folder, *_folders]) if entry not in others]
    sys.path[:] = others + _folders
    importlib.invalidate_caches()


def _forget_if_edited() -> None:
    """Python would go on with the old code, in the edited modules and in those that import them."""
    edited = {
        name
        for name, (path, was) in _imported.items()
        if _file_of(name) != path or fingerprints.of_files([path]) != was
    }
    if not edited:
        return
    users = {name for name in _imported.keys() & sys.modules.keys() if files_of(sys.modules[name]).keys() & edited}
    for name in edited | users:
        sys.modules.pop(name, None)
        with contextlib.suppress(OSError):
            Path(importlib.util.cache_from_source(str(_imported.pop(name)[0]))).unlink()


def _holders(module: ModuleType) -> Iterator[str]:
    """The modules that its names come from, which shows those that no `import` statement brought in."""
    for value in () if module.__name__ in SCRIPT else list(vars(module).values()):
        name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if isinstance(name, str) and name not in SCRIPT:
            yield name


def _imports(name: str, path: Path) -> Iterator[str]:
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    for written in _written_imports(path.read_bytes()) if path.suffix == ".py" else ():
        with contextlib.suppress(ImportError):
            yield importlib.util.resolve_name(written, package)


@functools.lru_cache(maxsize=1024)
def _written_imports(source: bytes) -> list[str]:
    """Each name that may be a module, with its leading dots."""
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):
        return []
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = "." * node.level + (node.module or "")
            names += [parent, *(f"{parent}{'.' * bool(node.module)}{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names += [str(first.value) for first in node.args[:1] if isinstance(first, ast.Constant)]
    return names


def _is_installed(top: str) -> bool:
    path = None if top in sys.stdlib_module_names else _file_of(top)
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return top in sys.stdlib_module_names or (path is not None and any(map(path.is_relative_to, libraries)))


def _file_of(name: str) -> Path | None:
    """Where an import would find the module now, without running it or its packages. Else, where it was found."""
    parts, folders, spec = name.split("."), None, None
    for depth in range(1, len(parts) + 1):
        if depth == 1:
            spec = next(filter(None, (finder.find_spec(parts[0], None) for finder in sys.meta_path)), None)
        else:
            spec = importlib.machinery.PathFinder.find_spec(parts[depth - 1], folders) if folders else None
        folders = list(spec.submodule_search_locations or ()) if spec else None
    file = spec.origin if spec and spec.has_location else getattr(sys.modules.get(name), "__file__", None)
    return Path(file) if file and Path(file).is_file() else None
