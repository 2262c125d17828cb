"""Stored files: writing them whole, their checksums, their versions and their migrations."""
