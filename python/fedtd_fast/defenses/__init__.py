"""Defenses: short recipes over the shared parts in `defenses.parts`. Subclass `defenses.base.Defense` to add one."""

from fedtd_fast.registry import Registry

DEFENSES = Registry(
    "defense",
    __name__,
    {
        "fedavg": "fedavg:FedAvg",
        "oracle": "oracle:Oracle",
        "fedtd": "fedtd:FedTD",
        "fedtd-guard": "fedtd_guard:FedTDGuard",
        "prune": "edge_filters:Prune",
        "no-edges": "edge_filters:NoEdges",
        "rigbd": "rigbd:RIGBD",
        "fedtge": "fedtge:FedTGE",
        "fedgta": "fedgta:FedGTA",
        "fggp": "fggp:FGGP",
        "g2uard": "g2uard:G2uard",
        "sageflow": "sageflow:Sageflow",
        "fltrust": "fltrust:FLTrust",
        "crowdguard": "crowdguard:CrowdGuard",
        "flshield": "flshield:FLShield",
        "deepsight": "deepsight:DeepSight",
        "median": "median:Median",
        "trimmed-mean": "trimmed_mean:TrimmedMean",
        "krum": "krum:Krum",
        "multi-krum": "krum:MultiKrum",
        "bulyan": "bulyan:Bulyan",
        "rfa": "rfa:RFA",
        "norm-clip": "norm_clip:NormClip",
        "weak-dp": "norm_clip:WeakDP",
        "dp": "dp:DP",
        "rlr": "rlr:RLR",
        "dnc": "dnc:DnC",
        "nnm": "nnm:NNM",
        "bucketing": "bucketing:Bucketing",
        "centered-clipping": "centered_clipping:CenteredClipping",
        "caf": "caf:CAF",
        "signguard": "signguard:SignGuard",
        "crfl": "crfl:CRFL",
        "foolsgold": "foolsgold:FoolsGold",
        "multi-metrics": "multi_metrics:MultiMetrics",
        "freqfed": "freqfed:FreqFed",
        "fedcpa": "fedcpa:FedCPA",
        "flame": "flame:FLAME",
        "fl-defender": "fl_defender:FLDefender",
        "fldetector": "fldetector:FLDetector",
        "alignins": "alignins:AlignIns",
        "composed": "composed:Composed",
    },
    extensible=True,
)
DEFAULT_DEFENSES = {"graph": "fedtd", "whole-graph": "flame", "image": "flame", "table": "flame", "links": "flame"}
# Those that work under secure aggregation, for a list that loads none of them.
ON_THE_SUM = ("fedavg", "oracle", "prune", "no-edges", "dp", "crfl", "rigbd")
NO_DEFENSE = "fedavg"
ORACLE = "oracle"
