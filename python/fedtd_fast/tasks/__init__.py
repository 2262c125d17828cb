"""What is learned. A task owns its rows, its model, its trainer, its victims and its scores."""
