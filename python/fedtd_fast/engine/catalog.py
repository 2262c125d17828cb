"""The names that a run can use. Importing this loads nothing heavy."""

from fedtd_fast.attacks import ATTACKS
from fedtd_fast.data import PARTITIONS
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.importers import DATASETS
from fedtd_fast.models import GRAPH_MODELS, SAMPLE_MODELS


def names() -> dict[str, list[str]]:
    return {
        "datasets": DATASETS.names(),
        "partitions": PARTITIONS.names(),
        "models": GRAPH_MODELS.names() + SAMPLE_MODELS.names(),
        "attacks": ATTACKS.names(),
        "defenses": DEFENSES.names(),
    }
