"""The server. It writes each round's model, with its guard, to the folder `out`, and at the end `outcomes.json`."""

import dataclasses
import json
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp

from defended_app.task import CLASSES, FEATURES, TARGET_CLASS, Net, make_graph, with_trigger
from fedtd_fast.flower import DefenseStrategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    torch.manual_seed(config["seed"])
    strategy = DefenseStrategy(
        config["defense"],
        Net(),
        clients=config["clients"],
        classes=CLASSES,
        features=FEATURES,
        settings=dict(pair.split("=") for pair in config["settings"].split()),
        attackers=config["attackers"],
        seed=config["seed"],
    )

    out = Path(config["out"])
    out.mkdir(parents=True, exist_ok=True)
    held_out = make_graph(seed=0)
    victims = (held_out.y != TARGET_CLASS).nonzero()[::5, 0]

    def save_and_score(round: int, arrays: ArrayRecord) -> MetricRecord:
        strategy.save(out / f"model-{round}.safetensors")
        right = strategy.predict(held_out).argmax(1) == held_out.y
        fooled = strategy.predict(with_trigger(held_out, victims))[victims].argmax(1) == TARGET_CLASS
        return MetricRecord({"accuracy": right.float().mean().item(), "attack-success": fooled.float().mean().item()})

    strategy.start(grid, num_rounds=config["rounds"], timeout=config["timeout"], evaluate_fn=save_and_score)
    rounds = [dataclasses.asdict(outcome) for outcome in strategy.outcomes]
    (out / "outcomes.json").write_text(json.dumps({"numbers": strategy.client_numbers, "rounds": rounds}, indent=2))
