"""Backdoor attacks. Subclass `attacks.base.GraphAttack` or `attacks.samples.SampleAttack` to add one."""

from fedtd_fast.registry import Registry

ATTACKS = Registry(
    "attack",
    __name__,
    {
        "none": "base:NoAttack",
    },
    extensible=True,
)
DEFAULT_ATTACKS = {"graph": "renyi", "image": "dba", "table": "dba"}
