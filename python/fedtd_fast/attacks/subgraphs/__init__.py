"""The parts shared by the graph attacks, which all join a few new nodes to each victim."""
