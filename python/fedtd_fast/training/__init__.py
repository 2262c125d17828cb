"""Clients' local training, for any set of clients at once."""
