"""The three trainers of graph models: fused, batched, and the loop."""
