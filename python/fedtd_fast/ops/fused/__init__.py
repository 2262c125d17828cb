"""The fused kernels for graph networks: train or predict for all clients in one call."""
