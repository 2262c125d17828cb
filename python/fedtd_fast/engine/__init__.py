"""The round loop, the trainers and the scorer."""
