"""Graph models for many clients at once, each client with its own parameters."""
