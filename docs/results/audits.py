"""The docs' table of audits, from audits.csv."""

import pandas

from docs.results.record import recorded
from docs.results.tables import GRAPHS, PARTITIONS, Rows

DATASETS = GRAPHS | {"mnist": "MNIST"}
LOUD = " †"


def worst_cases(*datasets: str) -> Rows:
    """From the least poisoning to the most. † marks an attack that cost too much accuracy to count as a backdoor."""
    yield [
        "",
        "Worst success",
        "The oracle's",
        "Worst poisoning",
        "Accuracy, unattacked",
        "Lowest accuracy",
        "Breaks at",
    ]
    audits = recorded("audits")
    for at in audits[audits.dataset.isin(datasets)].sort_values(["partition", "poisoning"]).itertuples():
        data = [DATASETS[at.dataset]] * (len(datasets) > 1)
        yield [
            ", ".join([f"`{at.defense}`", *data, PARTITIONS[at.partition]]),
            f"{at.attack_success:.0f}" + LOUD * (not at.counts),
            f"{at.oracle_attack_success:.0f}",
            f"{at.poisoning:z.0f} [{at.least:z.0f} to {at.most:z.0f}]".replace("-", "−") + LOUD * (not at.is_stealthy),
            f"{at.clean_accuracy:.0f}",
            f"{at.lowest_accuracy:.0f}",
            "held" if pandas.isna(at.breaks_at) else f"{at.breaks_at:.0f}",
        ]
