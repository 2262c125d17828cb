"""Defenses: short recipes over the shared parts in `defenses.parts`. Subclass `defenses.base.Defense` to add one."""

from fedtd_fast.registry import Registry

DEFENSES = Registry(
    "defense",
    __name__,
    {
        "fedavg": "fedavg:FedAvg",
        "oracle": "oracle:Oracle",
        "fedtd": "fedtd:FedTD",
        "fedtge": "fedtge:FedTGE",
        "fedgta": "fedgta:FedGTA",
        "fggp": "fggp:FGGP",
        "g2uard": "g2uard:G2uard",
        "sageflow": "sageflow:Sageflow",
        "fltrust": "fltrust:FLTrust",
        "crowdguard": "crowdguard:CrowdGuard",
        "flshield": "flshield:FLShield",
        "deepsight": "deepsight:DeepSight",
    },
    extensible=True,
)
DEFAULT_DEFENSES = {"graph": "fedtd", "image": "flame", "table": "flame"}
NO_DEFENSE = "fedavg"
ORACLE = "oracle"
