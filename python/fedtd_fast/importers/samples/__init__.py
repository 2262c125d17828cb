"""Readers of users' images and tables."""
