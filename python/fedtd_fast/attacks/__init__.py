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
    "dpgba": "dpgba:Dpgba",
    "spear": "spear:Spear",
    "own-features": "own_features:OwnFeatures",
    "covert-renyi": "covert:CovertRenyi",
    "covert-features": "covert:CovertFeatures",
    "badnets": "badnets:BadNets",
    "dba": "dba:Dba",
    "edge-case": "edge_case:EdgeCase",
    "semantic": "semantic:Semantic",
    "model-replacement": "model_replacement:ModelReplacement",
    "neurotoxin": "neurotoxin:Neurotoxin",
    "cerp": "cerp:Cerp",
    "a3fl": "a3fl:A3fl",
    "label-flip": "label_flip:GraphLabelFlip",
    "single-node": "single_node:SingleNode",
    "alie": "accuracy:Alie",
    "ipm": "accuracy:Ipm",
    "sign-flip": "accuracy:SignFlip",
    "min-max": "accuracy:MinMax",
    "min-sum": "accuracy:MinSum",
    "fang": "accuracy:Fang",
}
_ON_WHOLE_GRAPHS = {
    "renyi": "renyi:RewiredRenyi",
    "ws": "ws:RewiredWattsStrogatz",
    "ba": "ba:RewiredBarabasiAlbert",
    "gta": "rewiring.gta:RewiredGta",
    "opt-gdba": "rewiring.opt_gdba:RewiredOptGdba",
}
_ON_SAMPLES = {"label-flip": "label_flip:SampleLabelFlip"}
ATTACKS = Registry("attack", __name__, _BUILT_IN, extensible=True)
# On other data than nodes, some names stand for other classes.
ATTACKS_BY_KIND = {"graph": ATTACKS, "links": ATTACKS} | {
    kind: Registry("attack", __name__, _BUILT_IN | own, extensible=True)
    for kind, own in (("whole-graph", _ON_WHOLE_GRAPHS), ("image", _ON_SAMPLES), ("table", _ON_SAMPLES))
}
DEFAULT_ATTACKS = {"graph": "renyi", "whole-graph": "renyi", "image": "dba", "table": "dba", "links": "single-node"}
