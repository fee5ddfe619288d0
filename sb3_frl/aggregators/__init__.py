"""Aggregation rules: n updates in, one out."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from sb3_frl import rng
from sb3_frl.aggregators.base import Context, FunctionRule, Outcome, PreAggregator, Round, Rule
from sb3_frl.aggregators.centres import CenteredClipping, GeometricMedian
from sb3_frl.aggregators.coordinatewise import FedAvg, Meamed, Median, TrimmedMean
from sb3_frl.aggregators.fedpg_br import FedPgBr
from sb3_frl.aggregators.flame import Flame
from sb3_frl.aggregators.fltrust import FlTrust
from sb3_frl.aggregators.history import History
from sb3_frl.aggregators.krum import Bulyan, Krum, MultiKrum
from sb3_frl.aggregators.mda import Mda
from sb3_frl.aggregators.pipeline import Allowance, Pipeline
from sb3_frl.aggregators.pre import Arc, Bucketing, Nnm
from sb3_frl.kernels import threads
from sb3_frl.registry import Registry, build

__all__ = ["Context", "Outcome", "PreAggregator", "Rule", "aggregate", "register_aggregator"]

#: A name, a class, an instance or a plain function; or a list of pre-aggregators and a rule.
Aggregator = str | Callable[..., object] | Sequence[str | Callable[..., object]]

DEFAULT_AGGREGATOR = "history"
#: The best defence for a single round, of which nothing can be remembered.
MEMORYLESS_AGGREGATOR = ("arc", "trimmed_mean")

AGGREGATORS: Registry[Rule | PreAggregator] = Registry(
    "aggregator",
    {
        "history": History,
        "fedavg": FedAvg,
        "median": Median,
        "trimmed_mean": TrimmedMean,
        "meamed": Meamed,
        "geometric_median": GeometricMedian,
        "centered_clipping": CenteredClipping,
        "krum": Krum,
        "multi_krum": MultiKrum,
        "bulyan": Bulyan,
        "mda": Mda,
        "flame": Flame,
        "fedpg_br": FedPgBr,
        "fltrust": FlTrust,
        "nnm": Nnm,
        "arc": Arc,
        "bucketing": Bucketing,
    },
    bases=(Rule, PreAggregator),
    adapt=FunctionRule,
)
register_aggregator = AGGREGATORS.register


def make_pipeline(aggregator: Aggregator, options: Mapping[str, object] | None = None) -> Pipeline:
    """Build the pipeline for a name, a callable, or a list of pre-aggregators and a rule."""
    chain = aggregator if isinstance(aggregator, list | tuple) else [aggregator]
    stages, shared = AGGREGATORS.create(chain, options, shared=["max_byzantine"])
    return Pipeline(stages, build(Allowance, shared, "aggregator option"))


@functools.lru_cache(maxsize=64, typed=True)
def _built_in_pipeline(*names: str, **options: object) -> Pipeline:
    return make_pipeline(names, options)


def _pipeline(aggregator: Aggregator, options: Mapping[str, object]) -> Pipeline:
    """Checking the options takes longer than a small rule, so pipelines of built-in names are kept."""
    chain = aggregator if isinstance(aggregator, list | tuple) else (aggregator,)
    try:
        if AGGREGATORS.built_in.keys() >= set(chain):
            return _built_in_pipeline(*chain, **options)
    except TypeError:  # not hashable
        pass
    return make_pipeline(chain, options)


def _vector(label: str, value: ArrayLike | None, size: int) -> np.ndarray | None:
    array = None if value is None else np.ascontiguousarray(value, np.float64)
    if array is not None and (array.shape != (size,) or not np.isfinite(array).all()):
        raise ValueError(f"{label} must be finite and of shape ({size},)")
    return array


def aggregate(
    updates: ArrayLike,
    name: Aggregator = MEMORYLESS_AGGREGATOR,
    *,
    seed: int = 0,
    previous: ArrayLike | None = None,
    server_update: ArrayLike | None = None,
    batch_size: int = 16,
    **kwargs: object,
) -> np.ndarray:
    """Aggregate the rows of an (n, d) array into a (d,) float64 array. Rows that are not finite are dropped first.

    :param name: A rule, a list of pre-aggregators and a rule, or a callable.
    :param seed: For the draws of ``flame`` and ``bucketing``.
    :param previous: Last round's result, where ``centered_clipping`` starts. Zero by default.
    :param server_update: The server's own update, for ``fltrust``.
    :param batch_size: Episodes behind each update, for ``fedpg_br``.
    :param kwargs: ``max_byzantine`` and the options of the chosen rules.
    """
    rows = np.asarray(updates)
    if rows.ndim != 2 or 0 in rows.shape or rows.dtype.kind not in "biuf":
        raise ValueError(f"updates must be real numbers of shape (n, d), one row each, not {rows.dtype} {rows.shape}")
    rows = np.ascontiguousarray(rows, np.float32 if rows.dtype == np.float32 else np.float64)
    if batch_size < 1:
        raise ValueError(f"batch_size={batch_size} must be at least 1")
    (n, d), pipeline = rows.shape, _pipeline(name, kwargs)
    pipeline.check(n)
    round_ = Round(key=rng.key(seed), batch_size=batch_size, server_update=_vector("server_update", server_update, d))
    centre = _vector("previous", previous, d)
    states = [] if centre is None else [*({} for _ in pipeline.pre), {"centre": centre}]
    if rows.size < threads.VALUES_PER_THREAD:
        result = pipeline(rows, round_, states)
    else:
        with threads.allowed(threads.n_cores()):
            result = pipeline(rows, round_, states)
    if result.sound is not None and not result.sound.any():
        raise ValueError("Every update is NaN, infinite or too large to square: there is nothing to aggregate")
    return result.update
