"""The warning that a graph's features are too large or too small to learn well. Images and tables are standardised."""

from fedtd_fast.data.client_graphs import ClientGraphs

# Initial weights and step sizes suit rows of about unit length. With no norm, a GCN loses 15 points or more at 0.03,
# and L_ESC can fail from a few hundred.
SHORTEST, LONGEST = 0.15, 100.0
REMEDY = 3


def scale_warnings(clients: object) -> list[str]:
    """`clients` are the data that a task trains on, of any kind."""
    if not isinstance(clients, ClientGraphs):
        return []
    features = clients.features
    is_empty = not (features.values.any() or features.dense.any())
    squares = features.squared_norms()
    # Squares that all vanish in float32 have no median, and count as 0.
    length = float(squares[squares > 0].median().nan_to_num(0).sqrt())
    if is_empty or SHORTEST <= length <= LONGEST:
        return []
    return [
        f"The features may be too {'small' if length < SHORTEST else 'large'} to learn well: a typical node's row has "
        f"length {length:.3g}, and training suits {SHORTEST:g} to {LONGEST:g}. Set data.row_length={REMEDY} to scale "
        "every row, or standardise the columns if their units differ."
    ]
