"""The audit of a defense: a search for its worst case, confirmed on seeds that the search never saw."""
