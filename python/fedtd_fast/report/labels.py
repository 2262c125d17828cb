"""What the report calls things."""

from collections.abc import Iterable
from typing import Any

ABSENT = "–"
# Only the letter case differs from the names that commands take.
_SPELLINGS = {
    name.lower(): name
    for name in """
        Cora CiteSeer PubMed CS Physics Photo Actor MNIST Fashion-MNIST EMNIST FEMNIST CIFAR10 CIFAR100 CINIC10 LOAN
        IID Louvain Dirichlet GCN GAT SAGE MLP CNN ResNet18 ResNet34 ResNet50
        Renyi WS BA GTA UGBA Opt-GDBA BadNets DBA Neurotoxin CerP A3FL Own-features Renyi-lying Renyi-adaptive
        FedAvg Oracle FedTD FedTGE FedGTA FGGP G2uard Sageflow FLTrust CrowdGuard FLShield DeepSight Median Trimmed-mean
        Krum Multi-Krum Bulyan RFA Norm-clip Weak-DP RLR DnC FoolsGold Multi-metrics FreqFed FedCPA FLAME FL-Defender
        FLDetector AlignIns FedTD-guard Prune No-edges
    """.split()  # noqa: SIM905
}


def plain(value: object) -> str:
    """Spells out control characters, which SVG and LaTeX cannot hold."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))


def level(axis: str, value: Any) -> str:
    """A value of an axis, worded so that it can stand without the axis's name."""
    if (axis, value) == ("attack", "none"):
        return "no attack"
    if isinstance(value, str) and "." not in axis:
        return _SPELLINGS.get(value) or plain(value)
    return setting(axis, value)


def setting(name: str, value: Any) -> str:
    return plain(f"{name}={written(value)}")


def written(value: Any) -> str:
    """As in a study's file."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def joined(parts: Iterable[str]) -> str:
    return ", ".join(part for part in parts if part and part != ABSENT)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s"
