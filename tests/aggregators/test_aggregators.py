import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.spatial.distance import cdist, pdist
from sklearn.cluster import HDBSCAN

from sb3_frl import aggregate, geometry, register_aggregator
from sb3_frl.aggregators import AGGREGATORS, MEMORYLESS_AGGREGATOR, make_pipeline
from sb3_frl.aggregators.base import Round, Rule
from sb3_frl.kernels import threads

RULES = [name for name, cls in AGGREGATORS.built_in.items() if issubclass(cls, Rule)]
CHAINS = [*RULES, list(MEMORYLESS_AGGREGATOR), ["bucketing", "median"], ["arc", "nnm", "trimmed_mean"], ["nnm", "krum"]]


@st.composite
def updates(draw, least=1, most=14):
    """Gaussian rows, some of them far away, and some of those identical, as attackers' are."""
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, d = draw(st.integers(least, most)), draw(st.sampled_from([2, 7, 40, 300]))
    rows = generator.normal(size=(n, d)) + generator.normal(size=d)
    rows[: draw(st.integers(0, n // 3))] = generator.normal(size=d) * 4
    return rows


def run(rows, name, **kwargs):
    return aggregate(rows, name, **{"server_update": np.ones(rows.shape[1])} | kwargs)


def close(a, b, tolerance=1e-9):
    np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(np.abs(b).max(), 1e-300))


def krum_order(rows, c):
    squared = cdist(rows, rows, "sqeuclidean")
    scores = [sum(sorted(np.delete(line, i))[: max(len(rows) - c - 2, 1)]) for i, line in enumerate(squared)]
    return sorted(range(len(rows)), key=lambda i: (round(scores[i], 8), np.linalg.norm(rows[i])))


def around_median(rows, keep):
    nearest = np.argsort(np.abs(rows - np.median(rows, axis=0)), axis=0)[:keep]
    return np.take_along_axis(rows, nearest, axis=0).mean(axis=0)


@given(updates(most=40), st.sampled_from([np.float32, np.float64]), st.data())
def test_coordinatewise_rules_match_numpy_and_scipy(rows, dtype, data):
    n, given_rows = len(rows), rows.astype(dtype)
    rows, c = given_rows.astype(float), data.draw(st.integers(0, (n - 1) // 2))
    close(aggregate(given_rows, "fedavg"), rows.mean(axis=0))
    close(aggregate(given_rows, "median"), np.median(rows, axis=0))
    close(aggregate(given_rows, "trimmed_mean", max_byzantine=c), stats.trim_mean(rows, (c + 0.1) / n))
    close(aggregate(given_rows, "meamed", max_byzantine=c), around_median(rows, n - c))


@given(updates(least=3))
def test_geometric_median_is_no_worse_than_scipys_minimum(rows):
    rows = rows[:, :7]

    def cost(point):
        return np.linalg.norm(rows - point, axis=1).sum()

    best = min(optimize.minimize(cost, rows.mean(axis=0)).fun, *map(cost, rows))
    assert cost(aggregate(rows, "geometric_median")) <= best * (1 + 1e-9)


@given(st.integers(0, 1000), st.sampled_from([1e-1, 1e-2, 1e-3]))
def test_geometric_median_converges_on_nearly_collinear_rows(seed, thickness):
    rows = np.random.default_rng(seed).normal(size=(10, 6)) * [1, *[thickness] * 5]
    offsets = rows - aggregate(rows, "geometric_median")
    distances = np.linalg.norm(offsets, axis=1)
    pull = (offsets[distances > 0] / distances[distances > 0, None]).sum(axis=0)
    assert np.linalg.norm(pull) <= np.count_nonzero(distances == 0) + 1e-5


@given(st.integers(0, 1000), st.integers(1, 7), st.integers(1, 40), st.integers(1, 20))
def test_geometric_medians_side_by_side_equal_those_taken_one_by_one(seed, n, count, d):
    sets = np.random.default_rng(seed).normal(size=(n, count, d)).clip(-1, 1).astype(np.float32)
    sets[: n // 2, ::3] = sets[0, ::3]
    together = geometry.geometric_medians(sets)
    for index, point in enumerate(together):
        rows = sets[:, index]
        assert np.array_equal(point, geometry.geometric_medians(rows[:, None])[0])
        costs = [np.linalg.norm(rows - each, axis=1).sum() for each in (point, aggregate(rows, "geometric_median"))]
        assert costs[0] == pytest.approx(costs[1], rel=1e-9)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[0], [0], [0], [10], [20]], [0]),
        ([[0, 0], [0, 0], [0, 0], [10, 3], [20, -7]], [0, 0]),
        ([[3, 4]] * 4, [3, 4]),
        ([[1, 1], [11, 2], [-9, 3]], [1, 1]),  # the vertex of an angle above 120 degrees
    ],
)
def test_geometric_median_lands_exactly_on_a_row(rows, expected):
    assert aggregate(rows, "geometric_median").tolist() == expected


@given(updates(least=3), st.data())
def test_krum_family_matches_the_definitions(rows, data):
    n = len(rows)
    c = data.draw(st.integers(0, (n - 3) // 2))
    close(aggregate(rows, "krum", max_byzantine=c), rows[krum_order(rows, c)[0]])
    close(aggregate(rows, "multi_krum", max_byzantine=c), rows[krum_order(rows, c)[: n - c]].mean(axis=0))
    c, left, chosen = (n - 3) // 4, list(range(n)), []
    while len(chosen) < n - 2 * c:
        chosen.append(left.pop(krum_order(rows[left], c)[0]))
    close(aggregate(rows, "bulyan"), around_median(rows[chosen], n - 4 * c))


@given(updates(least=3, most=11), st.data())
def test_mda_finds_the_least_diameter_of_all_subsets(rows, data):
    n = len(rows)
    c = data.draw(st.integers(0, (n - 1) // 2))
    result = make_pipeline("mda", {"max_byzantine": c})(rows, Round())
    assert result.weights.sum() == n - c
    assert pdist(rows[result.weights]).max() == min(
        pdist(subset).max() for subset in itertools.combinations(rows, n - c)
    )
    close(result.update, rows[result.weights].mean(axis=0))


def test_mda_searches_14_million_subsets():
    rows = np.random.default_rng(0).normal(size=(30, 400))
    rows[:9] *= 1.5
    close(aggregate(rows, "mda", max_byzantine=9), rows[9:].mean(axis=0))


@given(updates(least=3, most=30))
def test_flame_admits_what_hdbscan_admits(rows):
    n, norms = len(rows), np.linalg.norm(rows, axis=1)
    distances = cdist(rows, rows, "cosine").round(13).clip(0)
    options = {"metric": "precomputed", "min_samples": 1, "allow_single_cluster": True, "copy": True}
    admitted = HDBSCAN(min_cluster_size=n // 2 + 1, **options).fit_predict(distances) >= 0
    clipped = rows * np.minimum(1, np.median(norms) / norms)[:, None]
    close(aggregate(rows, "flame", noise=0), clipped[admitted].mean(axis=0))


def test_flames_noise_is_a_thousandth_of_the_median_norm():
    rows = np.random.default_rng(0).normal(size=(9, 5000))
    noise = aggregate(rows, "flame") - aggregate(rows, "flame", noise=0)
    assert noise.std() == pytest.approx(0.001 * np.median(np.linalg.norm(rows, axis=1)), rel=0.05)
    assert not np.array_equal(aggregate(rows, "flame", seed=1), aggregate(rows, "flame", seed=2))


@given(updates(least=5), st.floats(0.3, 1.5))
def test_fedpg_br_matches_the_papers_two_filters(rows, factor):
    n, sigma = len(rows), factor * np.median(pdist(rows)) / 2 * 1.01

    def within(radius):
        core = rows[(cdist(rows, rows) <= radius).sum(axis=1) > n / 2]
        if not len(core):
            return core
        centre = min(core, key=lambda row: (round(np.linalg.norm(row - core.mean(axis=0)), 9), np.linalg.norm(row)))
        return rows[np.linalg.norm(rows - centre, axis=1) <= radius]

    kept = within(2 * sigma * math.sqrt(2 * math.log(2 * n / 0.6) / 16))
    kept = kept if len(kept) >= 0.6 * n else within(2 * sigma)
    close(aggregate(rows, "fedpg_br", sigma=sigma), kept.mean(axis=0) if len(kept) else np.zeros(rows.shape[1]))


@given(updates())
def test_centered_clipping_and_fltrust_match_their_formulas(rows):
    start = centre = np.linspace(-1, 1, rows.shape[1])
    for _ in range(3):
        offsets = rows - centre
        centre = centre + np.mean([g * min(1, 0.7 / max(np.linalg.norm(g), 1e-300)) for g in offsets], axis=0)
    close(aggregate(rows, "centered_clipping", tau=0.7, previous=start), centre)

    trust = (1 - cdist(rows, [start], "cosine")[:, 0]).clip(0)
    scaled = rows * (np.linalg.norm(start) / np.linalg.norm(rows, axis=1))[:, None]
    close(aggregate(rows, "fltrust", server_update=start), trust @ scaled / trust.sum() if trust.any() else 0 * start)


@given(updates(least=3), st.data())
def test_pre_aggregators_match_their_definitions(rows, data):
    n, seen = len(rows), []
    c = data.draw(st.integers(0, (n - 1) // 2))

    def spy(received):
        seen.append(received)
        return received[0]

    aggregate(rows, ["nnm", spy], max_byzantine=c)
    close(seen[-1], [rows[np.argsort(line)[: n - c]].mean(axis=0) for line in cdist(rows, rows)])
    aggregate(rows, ["arc", spy], max_byzantine=c)
    norms = np.linalg.norm(rows, axis=1)
    close(seen[-1], rows * np.minimum(1, sorted(norms, reverse=True)[int(2 * c * (n - c) / n)] / norms)[:, None])
    aggregate(np.eye(n), ["bucketing", spy], bucket_size=3)
    assert sorted((seen[-1] > 0).sum(axis=1)) == sorted([3] * (n // 3) + [n % 3] * (n % 3 > 0))
    assert ((seen[-1] > 0).sum(axis=0) == 1).all()
    close(seen[-1].sum(axis=1), np.ones(len(seen[-1])))


@pytest.mark.parametrize("name", CHAINS, ids=str)
@given(rows=updates(), scale=st.sampled_from([1e-6, 1e6]))
def test_order_and_scale_do_not_matter_and_inputs_are_unchanged(name, rows, scale):
    rows.setflags(write=True)
    original, result = rows.copy(), run(rows, name)
    assert np.array_equal(rows, original)
    close(run(np.random.default_rng(0).permutation(rows), name), result, 1e-5)
    close(run(rows * scale, name, server_update=np.full(rows.shape[1], scale)) / scale, result, 1e-5)


@pytest.mark.parametrize("name", CHAINS, ids=str)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, 1e300])
def test_a_minority_of_unsound_rows_is_dropped(name, poison):
    rows = np.random.default_rng(1).normal(size=(11, 20))
    rows[[0, 4, 5, 9], 3] = poison
    close(run(rows, name), run(np.delete(rows, [0, 4, 5, 9], axis=0), name))


@pytest.mark.parametrize("name", [name for name in CHAINS if name != "fedavg"], ids=str)
@pytest.mark.parametrize("size", [1e6, 1e140])
def test_robust_rules_stay_near_the_honest_rows(name, size):
    rows = np.random.default_rng(2).normal(size=(15, 20))
    rows[:3] = size
    assert np.linalg.norm(run(rows, name)) < 10


@pytest.mark.parametrize("name", CHAINS, ids=str)
def test_all_zero_rows_give_zero(name):
    assert not run(np.zeros((7, 5)), name).any()


@pytest.mark.parametrize(("n", "n_threads"), [(1, 1), (7, 1), (9, 2), (44, 3)])
def test_distances_keep_their_precision_under_a_large_offset(n, n_threads, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(n, 1000)) + 1e9
    monkeypatch.setattr(threads, "VALUES_PER_THREAD", 100)
    with threads.allowed(n_threads):
        close(geometry.squared_distances(rows), cdist(rows, rows, "sqeuclidean"))


def test_a_share_of_attackers_rounds_up_within_what_the_rule_tolerates():
    pipeline = make_pipeline("trimmed_mean", {"max_byzantine": 0.3})
    assert [pipeline.max_byzantine(n) for n in (30, 10, 6, 4, 1)] == [9, 3, 2, 1, 0]
    assert make_pipeline(["bucketing", "median"]).max_byzantine(30) == 7


def test_a_users_rule_gets_a_copy_its_options_and_the_count():
    @register_aggregator("Shrunk-Mean")
    def shrunk(rows, factor, max_byzantine):
        rows *= factor
        return rows.mean(axis=0) + max_byzantine

    rows = np.ones((5, 2))
    assert aggregate(rows, "shrunk_mean", factor=3).tolist() == [5, 5]
    assert rows.max() == 1


@pytest.mark.parametrize(
    ("rows", "name", "options", "message"),
    [
        (np.ones((4, 2)), "medain", {}, "did you mean 'median'"),
        (np.ones((4, 2)), "median", {"max_byzantin": 1}, "did you mean 'max_byzantine'"),
        (np.ones((4, 2)), "trimmed_mean", {"max_byzantine": 2}, "lower it to 1"),
        (np.ones((10, 2)), "bulyan", {"max_byzantine": 2}, "lower it to 1"),
        (np.ones((4, 2)), "median", {"max_byzantine": 1.5}, "whole number"),
        (np.ones((4, 2)), "nnm", {}, "exactly one rule"),
        (np.ones((4, 2)), ["median", "nnm"], {}, "exactly one rule"),
        (np.ones((4, 2)), "fltrust", {}, "server_update"),
        (np.ones((4, 2)), "fedpg_br", {"sigma": -1}, "sigma=-1"),
        (np.ones((4, 2)), lambda rows: rows, {}, "one row"),
        (np.ones(4), "median", {}, r"shape \(n, d\)"),
        (np.full((2, 2), np.nan), "median", {}, "nothing to aggregate"),
    ],
)
def test_bad_input_names_the_fix(rows, name, options, message):
    with pytest.raises(ValueError, match=message):
        aggregate(rows, name, **options)


@pytest.mark.parametrize("name", CHAINS, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_threads_do_not_change_a_bit(name, dtype, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(11, 6500)).astype(dtype)
    rows[3, -1] = np.nan
    alone = run(rows, name)
    monkeypatch.setattr(threads, "VALUES_PER_THREAD", 100)
    monkeypatch.setattr(threads, "n_cores", lambda: 3)
    assert np.array_equal(run(rows, name), alone)


def test_buckets_are_the_means_of_rows_in_order():
    rows, order = np.random.default_rng(0).normal(size=(7, 5000)), np.array([3, 0, 6, 2, 5, 1, 4])
    close(geometry.bucket_means(rows, order, 3), [rows[part].mean(axis=0) for part in np.split(order, [3, 6])])


@given(chosen=st.lists(st.booleans(), min_size=1, max_size=13).filter(any))
def test_the_mean_of_chosen_rows_ignores_the_others(chosen):
    chosen = np.array(chosen)
    rows = np.where(chosen[:, None], np.random.default_rng(0).normal(size=(len(chosen), 2100)), np.nan)
    close(geometry.mean(rows, chosen), rows[chosen].mean(axis=0))
