"""Backdoor attacks. Subclass `attacks.base.GraphAttack` or `attacks.samples.SampleAttack` to add one."""

from fedtd_fast.registry import Registry

_BUILT_IN = {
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
}
_ON_WHOLE_GRAPHS = {
    "renyi": "rewiring.random_shapes:Renyi",
    "ws": "rewiring.random_shapes:WattsStrogatz",
    "ba": "rewiring.random_shapes:BarabasiAlbert",
    "gta": "rewiring.gta:Gta",
    "opt-gdba": "rewiring.opt_gdba:OptGdba",
}
ATTACKS = Registry("attack", __name__, _BUILT_IN, extensible=True)
# On whole graphs, the same names stand for other classes.
ATTACKS_BY_KIND = dict.fromkeys(("graph", "image", "table"), ATTACKS) | {
    "whole-graph": Registry("attack", __name__, _BUILT_IN | _ON_WHOLE_GRAPHS, extensible=True)
}
DEFAULT_ATTACKS = {"graph": "renyi", "whole-graph": "renyi", "image": "dba", "table": "dba"}
