"""ByzFL's aggregation rules alone. The rest of that package imports torchvision, which this project does without."""

import importlib
import importlib.util
import sys

import pytest


def load():
    spec = importlib.util.find_spec("byzfl")
    if spec is None:
        pytest.skip("needs ByzFL: pip install --no-deps byzfl")
    # A package that is registered but not run still leads to its submodules.
    sys.modules.setdefault("byzfl", importlib.util.module_from_spec(spec))
    return importlib.import_module("byzfl.aggregators")
