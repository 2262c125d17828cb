"""Classifying images and the rows of tables."""
