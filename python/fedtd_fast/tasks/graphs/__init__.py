"""Classifying nodes, and classifying whole graphs."""
