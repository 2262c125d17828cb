"""A client. Its node config has `partition-id`, and `poisoned=true` if it attacks."""

from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from safetensors.torch import save_file

from defended_app.task import Net, make_graph, with_trigger
from fedtd_fast.flower import GraphClient

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    graph = make_graph(seed=1 + context.node_config["partition-id"])
    if context.node_config.get("poisoned"):
        graph = with_trigger(graph, victims=graph.train_mask.nonzero()[::3, 0])

    module = Net()
    client = GraphClient(message, module, graph, state=context.state)
    client.train(local_epochs=5)

    if context.run_config["save-uploads"]:
        folder = Path(context.run_config["out"]) / f"round-{message.content['config']['server-round']}"
        folder.mkdir(parents=True, exist_ok=True)
        save_file(module.state_dict() | client.report(), folder / f"{context.node_id}.safetensors")
    return client.reply()
