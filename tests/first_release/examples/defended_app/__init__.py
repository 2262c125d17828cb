"""A Flower app whose server aggregates with a defense of fedtd-fast."""
