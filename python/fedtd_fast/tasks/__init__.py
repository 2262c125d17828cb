"""What is learned. A task owns its rows, its model, its trainer, its victims and its scores."""

from fedtd_fast.registry import Registry

# By the kind of data.
TASKS = Registry(
    "task",
    __name__,
    {
        "graph": "graphs.nodes:NodeTask",
        "whole-graph": "graphs.whole_graphs:WholeGraphTask",
        "links": "links.task:LinkTask",
        "image": "samples.task:SampleTask",
        "table": "samples.task:SampleTask",
    },
)
