"""Readers of users' graphs."""
