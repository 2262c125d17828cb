"""Training and scoring on graphs."""
