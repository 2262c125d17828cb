"""Predicting links."""
