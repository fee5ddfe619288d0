"""Each rule against ByzFL's. Install that first, without its heavy dependencies: pip install --no-deps byzfl"""

import functools
import importlib
import importlib.util
import sys
import types

import common
import numpy as np
import torch as th
from common import best_seconds, header, row
from scipy.stats import gmean

from sb3_frl import aggregate

#: ByzFL's nnm holds n copies of the neighbours at once.
MOST_BYTES = 8e9


def byzfl():
    """ByzFL's rules alone: its package's own import pulls in torchvision."""
    package = types.ModuleType("byzfl")
    package.__path__ = importlib.util.find_spec("byzfl").submodule_search_locations
    sys.modules["byzfl"] = package
    return importlib.import_module("byzfl.aggregators")


def against_byzfl():
    theirs, sizes, ratios = byzfl(), [(30, 400), (30, 1_000_000), (1000, 10_000)], []
    header("ByzFL's time over ours", *(f"{n:,} x {d:,}" for n, d in sizes))

    def cases(c):
        return {
            "fedavg": ("fedavg", {}, theirs.Average),
            "median": ("median", {}, theirs.Median),
            "trimmed_mean": ("trimmed_mean", {}, lambda: theirs.TrMean(c)),
            "meamed": ("meamed", {}, lambda: theirs.Meamed(c)),
            "geometric_median": ("geometric_median", {}, lambda: theirs.GeometricMedian(1e-9, 8)),
            "centered_clipping": ("centered_clipping", {"tau": 5.0}, lambda: theirs.CenteredClipping(None, 3, 5.0)),
            "krum": ("krum", {}, lambda: theirs.Krum(c)),
            "multi_krum": ("multi_krum", {}, lambda: theirs.MultiKrum(c)),
            "nnm": (["nnm", "fedavg"], {}, lambda: lambda x: theirs.Average()(theirs.NNM(c)(x))),
            "bucketing": (["bucketing", "fedavg"], {}, lambda: lambda x: theirs.Average()(theirs.Bucketing(2)(x))),
            "arc": (["arc", "fedavg"], {}, lambda: lambda x: theirs.Average()(theirs.ARC(c)(x))),
        }

    data = [np.random.default_rng(0).standard_normal(size, np.float32) for size in sizes]
    for name in cases(0):
        line = []
        for rows in data:
            c = len(rows) // 5 if name == "bucketing" else 3 * len(rows) // 10
            ours, options, make = cases(c)[name]
            own = best_seconds(functools.partial(aggregate, rows, ours, max_byzantine=c, **options))
            if name == "nnm" and len(rows) * rows.nbytes > MOST_BYTES:
                continue
            # Their faster backend counts. Their arc changes its input.
            copies = rows.copy(), th.tensor(rows)
            line.append(min(best_seconds(lambda x=x, make=make: make()(x)) for x in copies) / own)
        ratios += line
        row(f"`{name}`", *(f"{ratio:.1f}x" for ratio in line), *["out of memory"] * (len(sizes) - len(line)))
    row("geometric mean", f"{gmean(ratios):.1f}x", "", "")


def mda():
    rows = np.random.default_rng(0).normal(size=(20, 30, 400))
    slowest = max(best_seconds(functools.partial(aggregate, each, "mda", max_byzantine=9), 0.02) for each in rows)
    print(f"n = 30, c = 9, the slowest of 20 inputs: {1000 * slowest:.1f} ms")


if __name__ == "__main__":
    common.main(__doc__, [against_byzfl, mda])
