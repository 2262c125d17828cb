"""Readers, partitions, and the batches of clients."""
