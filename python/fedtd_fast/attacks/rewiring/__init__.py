"""Attacks on whole graphs, which all rewrite a few of a victim graph's own nodes and add none."""
