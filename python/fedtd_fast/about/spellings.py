"""How papers spell the names of datasets and methods."""

# Only the letter case differs from the names that commands take.
SPELLINGS = {
    name.lower(): name
    for name in """
        Cora CiteSeer PubMed CS Physics Photo Actor MNIST Fashion-MNIST EMNIST FEMNIST CIFAR10 CIFAR100 CINIC10 LOAN
        IID Louvain Dirichlet GCN GAT SAGE MLP CNN ResNet18 ResNet34 ResNet50
        Renyi WS BA GTA UGBA Opt-GDBA BadNets DBA Neurotoxin CerP A3FL Own-features Renyi-lying Renyi-adaptive
        FedAvg Oracle FedTD FedTGE FedGTA FGGP G2uard Sageflow FLTrust CrowdGuard FLShield DeepSight Median Trimmed-mean
        Krum Multi-Krum Bulyan RFA Norm-clip Weak-DP RLR DnC FoolsGold Multi-metrics FreqFed FedCPA FLAME FL-Defender
        FLDetector AlignIns FedTD-guard Prune No-edges
        DPGBA SPEAR ALIE IPM Sign-flip Min-max Min-sum Fang NNM Bucketing Centered-clipping CAF SignGuard CRFL RIGBD DP
    """.split()  # noqa: SIM905
}
