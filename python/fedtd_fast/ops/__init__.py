"""One checked function per kernel. Each takes torch, NumPy or CuPy arrays and returns the same kind."""

from fedtd_fast.ops.graphs import Graphs

__all__ = ["Graphs"]
