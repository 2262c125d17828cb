"""Networks that turn a victim's features into its trigger, and their training. Cached results depend on this code."""
