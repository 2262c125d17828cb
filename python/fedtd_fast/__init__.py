"""A lab for backdoor attacks and defenses in federated learning.

Names are imported on first use, so that importing the package does not import torch.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedtd_fast import ops
    from fedtd_fast.audit.runner import run_audit
    from fedtd_fast.engine.federation import Federation
    from fedtd_fast.engine.run import run
    from fedtd_fast.errors import InputError
    from fedtd_fast.evaluation.result import Result
    from fedtd_fast.models.saved import load_model
    from fedtd_fast.studies.results import load_study
    from fedtd_fast.studies.runner import run_study

__all__ = [
    "Federation",
    "InputError",
    "Result",
    "__version__",
    "load_model",
    "load_study",
    "ops",
    "run",
    "run_audit",
    "run_study",
]
__version__ = "0.2.0"

_SOURCES = {
    "Federation": "engine.federation:Federation",
    "InputError": "errors:InputError",
    "Result": "evaluation.result:Result",
    "load_model": "models.saved:load_model",
    "load_study": "studies.results:load_study",
    "ops": "ops",
    "run": "engine.run:run",
    "run_audit": "audit.runner:run_audit",
    "run_study": "studies.runner:run_study",
}


def __getattr__(name: str) -> Any:
    if name not in _SOURCES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_SOURCES[name]}")


def __dir__() -> list[str]:
    return __all__
