"""The fused kernels for two-layer graph networks: train or predict for all clients in one call."""
