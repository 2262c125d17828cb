"""What a run measures, and whether that can be taken at face value."""
