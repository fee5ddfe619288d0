"""Norms, distances and centres of the rows of an (n, d) array.

Rows are C-contiguous, float32 or float64, and but for `norms` finite. Results are float64 unless they are rows
again, and never depend on a thread count.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

from sb3_frl.kernels import medians
from sb3_frl.kernels import rows as kernels
from sb3_frl.kernels.buffers import scratch
from sb3_frl.kernels.medians import WIDTH
from sb3_frl.kernels.rows import middle as middle
from sb3_frl.kernels.threads import spread

#: The geometric median's summed distance is within a factor of 1 + this of the least.
GEOMETRIC_MEDIAN_ERROR = 1e-6


def _tile(rows: np.ndarray, dtype: type | np.dtype) -> np.ndarray:
    return scratch("tile", (len(rows) + 4) * kernels.STRIDE, dtype)


def dot(a: np.ndarray, b: np.ndarray) -> float:
    return kernels.dot(a, b)


def norm(vector: np.ndarray) -> float:
    return math.sqrt(kernels.dot(vector, vector))


def unit(vector: np.ndarray) -> np.ndarray:
    """The vector's direction. Zero has none, and stays zero."""
    length = norm(vector)
    return vector / length if length > 0 else vector


def angle(a: np.ndarray, b: np.ndarray) -> float:
    """The angle in degrees; NaN if either vector is zero."""
    lengths = norm(a) * norm(b)
    return math.degrees(math.acos(max(-1.0, min(1.0, dot(a, b) / lengths)))) if lengths > 0 else math.nan


def norms(rows: np.ndarray) -> np.ndarray:
    out = np.empty(len(rows))
    spread(lambda part: kernels.norms(rows[part], out[part]), len(rows), rows.size)
    return out


def distances_to(rows: np.ndarray, point: np.ndarray) -> np.ndarray:
    out = np.empty(len(rows))
    spread(lambda part: kernels.distances_to(rows[part], point, out[part]), len(rows), rows.size)
    return out


def squared_distances(rows: np.ndarray) -> np.ndarray:
    """The (n, n) matrix of squared distances between rows."""
    out, bands = np.zeros((len(rows), len(rows))), np.arange(0, len(rows), kernels.BAND)
    bands[1::2] = bands[1::2][::-1]  # long bands and short ones in turn, so that all parts take equally long

    def fill(part: slice) -> None:
        kernels.squared_distances(rows, out, bands[part], _tile(rows, np.float64))

    spread(fill, len(bands), rows.size * len(bands))
    return out + out.T


def inner_products(rows: np.ndarray, others: np.ndarray | None = None) -> np.ndarray:
    """``rows @ others.T`` for float32 rows, to float32's precision. By default the others are the rows."""
    right = rows if others is None else others
    out = np.zeros((len(rows), len(right)))
    kernels.inner_products(rows.ravel(), right.ravel(), rows.shape[1], others is None, out)
    return out


@functools.cache
def _blas() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def eigen(symmetric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of a matrix or a stack of them: eigenvalues in rising order, and eigenvectors as columns.

    It runs on one thread. On busy cores, BLAS's threads take 30 times as long.
    """
    threaded = [(library, count) for library in _blas() if (count := library.num_threads) > 1]
    for library, _ in threaded:  # threadpoolctl's own limit() takes longer than a small matrix
        library.set_num_threads(1)
    try:
        return np.linalg.eigh(symmetric)
    finally:
        for library, count in threaded:
            library.set_num_threads(count)


def weighted_sum(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    out = np.empty(rows.shape[1])
    spread(lambda part: kernels.weighted_sum(weights, rows, out, part.start, part.stop), len(out), rows.size)
    return out


def scaled(rows: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Each row times its factor, in the precision of the rows."""
    out, factors = np.empty_like(rows), factors.astype(rows.dtype, copy=False)
    spread(lambda part: kernels.scale(rows[part], factors[part], out[part]), len(rows), rows.size)
    return out


def bucket_means(rows: np.ndarray, order: np.ndarray, size: int) -> np.ndarray:
    """The means of `size` rows at a time, taken in this order. The last may have fewer."""
    out = np.empty((-(-len(rows) // size), rows.shape[1]), rows.dtype)

    def fill(part: slice) -> None:
        kernels.bucket_means(rows, order, size, out, part.start, part.stop, np.empty(8 * kernels.COLUMNS))

    spread(fill, len(out), rows.size)
    return out


def mean(rows: np.ndarray, chosen: np.ndarray | None = None) -> np.ndarray:
    """The mean of all rows, or of those that a boolean mask chooses."""
    weights = np.full(len(rows), 1 / len(rows)) if chosen is None else chosen / np.count_nonzero(chosen)
    return weighted_sum(weights, rows)


def mix(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """``weights @ rows``, in the precision of the rows."""
    out = np.empty((len(weights), rows.shape[1]), rows.dtype)
    kernels.mix(weights.astype(rows.dtype, copy=False).ravel(), rows, out, _tile(rows, rows.dtype))
    return out


def _of_sorted_columns(kernel: Callable[..., None], rows: np.ndarray, count: int) -> np.ndarray:
    out = np.empty(rows.shape[1])
    spread(lambda part: kernel(rows, count, out, part.start, part.stop, _tile(rows, rows.dtype)), len(out), rows.size)
    return out


def trimmed_mean(rows: np.ndarray, trim: int) -> np.ndarray:
    return _of_sorted_columns(kernels.trimmed_mean, rows, trim)


def median(rows: np.ndarray) -> np.ndarray:
    return trimmed_mean(rows, (len(rows) - 1) // 2)


def mean_around_median(rows: np.ndarray, keep: int) -> np.ndarray:
    return _of_sorted_columns(kernels.mean_around_median, rows, keep)


def _solve(blocks: np.ndarray, points: np.ndarray, joined: bool) -> None:
    buffers, distances = np.empty((3, points.shape[1])), np.empty(blocks.shape[1] * WIDTH)
    medians.geometric_medians(blocks, points, joined, GEOMETRIC_MEDIAN_ERROR / 100, buffers, distances)


def geometric_median(rows: np.ndarray) -> np.ndarray:
    """The point with the least summed distance to the rows. Where a segment ties, its middle."""
    n, d = rows.shape
    if n <= 2 or d == 1:
        return median(rows)
    block = np.zeros((n, d + -d % WIDTH))
    block[:, :d] = rows
    point = median(block)
    _solve(block[None], point[None], joined=True)
    return point[:d]


def geometric_medians(sets: np.ndarray) -> np.ndarray:
    """(count, d): the geometric median of each of many small problems, given as (n, count, d)."""
    n, count, d = sets.shape
    if n <= 2 or d == 1:
        return median(np.ascontiguousarray(sets).reshape(n, -1)).reshape(count, d)
    if count % WIDTH:
        sets = np.concatenate([sets, np.zeros((n, -count % WIDTH, d), sets.dtype)], axis=1)
    lanes = np.ascontiguousarray(sets.reshape(n, -1, WIDTH, d).swapaxes(2, 3))
    points = median(lanes.reshape(n, -1)).reshape(-1, d * WIDTH)
    _solve(np.ascontiguousarray(lanes.reshape(n, -1, d * WIDTH).swapaxes(0, 1), np.float64), points, joined=False)
    return points.reshape(-1, d, WIDTH).swapaxes(1, 2).reshape(-1, d)[:count]
