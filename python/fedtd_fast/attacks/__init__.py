"""Backdoor attacks. Subclass `attacks.base.GraphAttack` or `attacks.samples.SampleAttack` to add one."""

from fedtd_fast.registry import Registry

ATTACKS = Registry(
    "attack",
    __name__,
    {
        "none": "base:NoAttack",
        "renyi": "renyi:Renyi",
        "ws": "ws:WattsStrogatz",
        "ba": "ba:BarabasiAlbert",
        "gta": "gta:Gta",
        "ugba": "ugba:Ugba",
        "opt-gdba": "opt_gdba:OptGdba",
        "own-features": "own_features:OwnFeatures",
        "badnets": "badnets:BadNets",
        "dba": "dba:Dba",
        "edge-case": "edge_case:EdgeCase",
        "semantic": "semantic:Semantic",
        "model-replacement": "model_replacement:ModelReplacement",
        "neurotoxin": "neurotoxin:Neurotoxin",
        "cerp": "cerp:Cerp",
        "a3fl": "a3fl:A3fl",
    },
    extensible=True,
)
DEFAULT_ATTACKS = {"graph": "renyi", "image": "dba", "table": "dba"}
