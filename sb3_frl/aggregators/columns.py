"""How much each row counts in a rule that treats each coordinate on its own.

In one coordinate, the rows whose values the rule averages share a weight of 1, and so do rows that tie with them.
A row's share is its sum over the coordinates. A sample of them is enough, and each round takes another.
"""

import numpy as np

_SAMPLE = 64


def _sample(rows: np.ndarray, round_: int) -> np.ndarray:
    """(coordinates, n), evenly spread over the network."""
    stride = -(-rows.shape[1] // _SAMPLE)
    return np.ascontiguousarray(rows[:, round_ % stride :: stride].T)


def _shared(used: np.ndarray) -> np.ndarray:
    return (used / used.sum(axis=1, keepdims=True)).sum(axis=0)


def shares_between(rows: np.ndarray, trim: int, round_: int) -> np.ndarray:
    """For a mean without the `trim` largest and `trim` smallest values."""
    values = _sample(rows, round_)
    ordered = np.sort(values)
    return _shared((ordered[:, trim, None] <= values) & (values <= ordered[:, -1 - trim, None]))


def shares_around_median(rows: np.ndarray, keep: int, round_: int) -> np.ndarray:
    """For a mean of the `keep` values nearest the median."""
    values, n = _sample(rows, round_).astype(np.float64), len(rows)
    ordered = np.sort(values)
    distances = np.abs(values - (ordered[:, (n - 1) // 2, None] + ordered[:, n // 2, None]) / 2)
    return _shared(distances <= np.sort(distances)[:, keep - 1, None])
