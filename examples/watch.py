"""Logs each round to a CSV file, and stops once accuracy on validation data has not risen for five rounds.

python examples/watch.py
"""

import csv

import fedtd_fast

PATIENCE = 5

with open("rounds.csv", "w", newline="") as file:
    log, accuracies = csv.writer(file), []
    log.writerow(["round", "longest_update", "validation_accuracy"])

    def on_round(federation, record):
        accuracies.append(federation.validate()["accuracy"])
        log.writerow([record["round"], float(federation.updates.norms().max()), accuracies[-1]])
        return accuracies.index(max(accuracies)) < len(accuracies) - PATIENCE

    result = fedtd_fast.run(defense="norm-clip+flame", attack="own-features", on_round=on_round)

print(f"Stopped after round {len(result.history)}, with a test accuracy of {result.accuracy:.1f}%.")
