"""Passes over an (n, d) array of updates, float32 or float64. Sums are float64.

Kernels that compare rows work on a ``tile``: a flat copy of a few columns of every row, which fits the cache.
Those that take `first` and `stop` fill only that part of `out`.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from sb3_frl.kernels.jit import helper, inline, kernel, summing_kernel
from sb3_frl.kernels.mlp import add_products, four, load_four
from sb3_frl.kernels.simd import LANES, NARROW, fill, load, load_narrow, maximum, minimum, store, total

#: Columns of a tile, and the length of its rows.
COLUMNS = 256
STRIDE = COLUMNS + NARROW
#: So many rows of a float64 tile stay in the fastest cache while the others pass.
BAND = 8
_CHUNK = 2048
_ZEROS = np.zeros(NARROW, np.float32)


@summing_kernel
def dot(a: Any, b: Any) -> float:
    result = 0.0
    for j in range(len(a)):
        result += np.float64(a[j]) * b[j]
    return result


@register_jitable
def middle(values: np.ndarray) -> float:
    """The median of a short vector, ten times as fast as NumPy's. Python and allocating kernels can both call it."""
    ordered = values.copy()
    ordered.sort()
    return float(ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


@summing_kernel
def norms(rows: Any, out: Any) -> None:
    for i in range(len(rows)):
        result = 0.0
        for j in range(rows.shape[1]):
            result += np.float64(rows[i, j]) * np.float64(rows[i, j])
        out[i] = math.sqrt(result)


@summing_kernel
def distances_to(rows: Any, point: Any, out: Any) -> None:
    for i in range(len(rows)):
        result = 0.0
        for j in range(len(point)):
            result += (rows[i, j] - point[j]) * (rows[i, j] - point[j])
        out[i] = math.sqrt(result)


@kernel
def weighted_sum(weights: Any, rows: Any, out: Any, first: int, stop: int) -> None:
    """Rows of weight 0 are not read, so they need not be finite."""
    for start in range(first, stop, _CHUNK):
        sums = out[start : min(start + _CHUNK, stop)]
        for j in range(len(sums)):
            sums[j] = 0.0
        i = 0
        while i < len(rows):
            p, a = weights[i], rows[i][start:]
            if i + 4 <= len(rows) and p * weights[i + 1] * weights[i + 2] * weights[i + 3] != 0:
                # Memory delivers four rows at a time faster than one. The order of the sum is the same.
                q, r, s = weights[i + 1], weights[i + 2], weights[i + 3]
                b, c, d = rows[i + 1][start:], rows[i + 2][start:], rows[i + 3][start:]
                for j in range(len(sums)):
                    sums[j] = sums[j] + p * a[j] + q * b[j] + r * c[j] + s * d[j]
                i += 3
            elif p != 0:
                for j in range(len(sums)):
                    sums[j] += p * a[j]
            i += 1


@kernel
def scale(rows: Any, factors: Any, out: Any) -> None:
    for i in range(len(rows)):
        factor, row, target = factors[i], rows[i], out[i]
        for j in range(len(row)):
            target[j] = row[j] * factor


@kernel
def bucket_means(rows: Any, order: Any, size: int, out: Any, first: int, stop: int, sums: Any) -> None:
    """Row b of `out` is the mean of the rows ``order[b * size : (b + 1) * size]``."""
    for bucket in range(first, stop):
        members = order[bucket * size : (bucket + 1) * size]
        for start in range(0, rows.shape[1], len(sums)):
            target, weight = out[bucket][start : start + len(sums)], 1 / len(members)
            for j in range(len(target)):
                sums[j] = 0.0
            for member in members:
                row = rows[member][start:]
                for j in range(len(target)):
                    sums[j] += weight * row[j]
            for j in range(len(target)):
                target[j] = sums[j]


@helper
def _copy_tile(rows: Any, start: int, stop: int, tile: Any) -> int:
    """Copy the columns from `start` on, pad them with zeros to whole vectors, and return their number."""
    count = min(COLUMNS, stop - start)
    for i in range(len(rows)):
        source, target = rows[i][start : start + count], tile[i * STRIDE : (i + 1) * STRIDE]
        for j in range(count):
            target[j] = source[j]
        for j in range(count, (count + LANES - 1) // LANES * LANES):
            target[j] = 0.0
    return count


@inline
def _add_squares(sums: Any, x: Any, others: Any) -> Any:
    a, b, c, d = x - others[0], x - others[1], x - others[2], x - others[3]
    return sums[0] + a * a, sums[1] + b * b, sums[2] + c * c, sums[3] + d * d


@inline
def _add_below_diagonal(out: Any, i: int, first: int, sums: Any) -> None:
    totals = total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])
    for k in range(min(4, i - first)):
        out[i, first + k] += totals[k]


@kernel
def squared_distances(rows: Any, out: Any, bands: Any, tile: Any) -> None:
    """Add to `out` (n, n), below its diagonal, in the columns from each of the `bands` to `BAND` further on.

    They come from differences, which keeps full precision under a large common offset.
    """
    n, zero = len(rows), fill(load_narrow(tile, 0), 0.0)
    for start in range(0, rows.shape[1], COLUMNS):
        count = _copy_tile(rows, start, rows.shape[1], tile)
        for band in bands:
            for i in range(band + 1, n, 2):
                following = min(i + 1, n - 1)
                for first in range(band, min(band + BAND, following), 4):
                    others = four(first, n)
                    a = b = (zero, zero, zero, zero)
                    for j in range(0, count, NARROW // 2):
                        x = load_four(tile, j, others, np.intp(STRIDE))
                        a = _add_squares(a, load_narrow(tile, i * STRIDE + j), x)
                        b = _add_squares(b, load_narrow(tile, following * STRIDE + j), x)
                    _add_below_diagonal(out, i, first, a)
                    if following > i:
                        _add_below_diagonal(out, following, first, b)


@inline
def _add_multiples(sums: Any, x: Any, others: Any) -> Any:
    return sums[0] + x * others[0], sums[1] + x * others[1], sums[2] + x * others[2], sums[3] + x * others[3]


@inline
def _add_totals(out: Any, first: int, sums: Any) -> None:
    totals = total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])
    for k in range(min(4, len(out) - first)):
        out[first + k] += totals[k]


@kernel
def inner_products(left: Any, right: Any, d: int, symmetric: bool, out: Any) -> None:
    """Add ``left @ right.T`` to `out`, for flattened float32 rows of length d. Short runs are summed in float32."""
    (n, m), zero, whole = out.shape, fill(load_narrow(_ZEROS, 0), 0.0), d - d % NARROW
    for start in range(0, whole, _CHUNK):
        for first in range(0, m, 4):
            others = four(first, m)
            for i in range(first if symmetric else 0, n, 4):
                p, q, r, s = four(i, n)
                a = b = c = e = (zero, zero, zero, zero)
                for j in range(start, min(start + _CHUNK, whole), NARROW):
                    x = load_four(right, j, others, np.intp(d))
                    a = _add_multiples(a, load_narrow(left, p * d + j), x)
                    b = _add_multiples(b, load_narrow(left, q * d + j), x)
                    c = _add_multiples(c, load_narrow(left, r * d + j), x)
                    e = _add_multiples(e, load_narrow(left, s * d + j), x)
                for k, sums in enumerate((a, b, c, e)):
                    if i + k < n:
                        _add_totals(out[i + k], first, sums)
    for i in range(n):
        for k in range(i + 1 if symmetric else m):
            for j in range(whole, d):
                out[i, k] += np.float64(left[i * d + j]) * right[k * d + j]
            if symmetric:
                out[k, i] = out[i, k]


@kernel
def mix(weights: Any, rows: Any, out: Any, tile: Any) -> None:
    """``out = weights @ rows``, with `weights` flattened. `tile` has four spare rows.

    BLAS would start threads that then spin on the cores where agents run.
    """
    n, lanes = len(rows), LANES * 4 // tile.itemsize
    zero, spare = fill(load(tile, 0), 0.0), n * STRIDE
    for start in range(0, rows.shape[1], COLUMNS):
        count = _copy_tile(rows, start, rows.shape[1], tile)
        for first in range(0, len(out), 4):
            i, j, k, m = four(first, len(out))
            for s in range(0, count, lanes):
                sums = (zero, zero, zero, zero)
                a, b, c, d = add_products(sums, weights, (i * n, j * n, k * n, m * n), 1, tile, s, np.intp(STRIDE), n)
                store(tile, spare + s, a)
                store(tile, spare + STRIDE + s, b)
                store(tile, spare + 2 * STRIDE + s, c)
                store(tile, spare + 3 * STRIDE + s, d)
            for r in range(min(4, len(out) - first)):
                source, target = tile[spare + r * STRIDE :], out[first + r][start : start + count]
                for s in range(count):
                    target[s] = source[s]


@helper
def _sort_columns(tile: Any, n: int, count: int) -> None:
    """Sort every column at once, with Batcher's merge exchange network (Knuth, Algorithm 5.2.2 M)."""
    lanes, top = LANES * 4 // tile.itemsize, 1
    while 2 * top < n:
        top *= 2
    p = top
    while p > 0:
        q, r, gap = top, 0, p
        while True:
            for i in range(n - gap):
                if i & p == r:
                    for at in range(i * STRIDE, i * STRIDE + count, lanes):
                        a, b = load(tile, at), load(tile, at + gap * STRIDE)
                        store(tile, at, minimum(a, b))
                        store(tile, at + gap * STRIDE, maximum(a, b))
            if q == p:
                break
            gap, q, r = q - p, q // 2, p
        p //= 2


@kernel
def trimmed_mean(rows: Any, trim: int, out: Any, first: int, stop: int, tile: Any) -> None:
    """Per column, the mean of all but the `trim` largest and `trim` smallest values."""
    n = len(rows)
    for start in range(first, stop, COLUMNS):
        count = _copy_tile(rows, start, stop, tile)
        _sort_columns(tile, n, count)
        sums = out[start : start + count]
        for j in range(count):
            sums[j] = 0.0
        for i in range(trim, n - trim):
            row = tile[i * STRIDE :]
            for j in range(count):
                sums[j] += row[j]
        for j in range(count):
            sums[j] /= n - 2 * trim


@kernel
def mean_around_median(rows: Any, keep: int, out: Any, first: int, stop: int, tile: Any) -> None:
    """Per column, the mean of the `keep` values nearest the median. Of two equally near, the lower."""
    n = len(rows)
    for start in range(first, stop, COLUMNS):
        count = _copy_tile(rows, start, stop, tile)
        _sort_columns(tile, n, count)
        sums, below, above = out[start : start + count], tile[(n - 1) // 2 * STRIDE :], tile[n // 2 * STRIDE :]
        # The nearest values are a window of the sorted column. Slide it up: value i + keep takes the place
        # of value i wherever it is nearer the median.
        best = tile[n * STRIDE :]
        for j in range(count):
            sums[j] = 0.0
        for place in range(keep):
            row = tile[place * STRIDE :]
            for j in range(count):
                best[j] = row[j]
            for i in range(place + keep, n, keep):
                row = tile[i * STRIDE :]
                for j in range(count):
                    nearer = np.float64(row[j]) + best[j] < np.float64(below[j]) + above[j]
                    best[j] = row[j] if nearer else best[j]
            for j in range(count):
                sums[j] += best[j]
        for j in range(count):
            sums[j] /= keep
