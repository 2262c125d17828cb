"""Ways to deal the nodes or samples of a dataset to clients."""
