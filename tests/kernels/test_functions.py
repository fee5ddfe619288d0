import numba
import numpy as np
import pytest

from sb3_frl.kernels import functions
from sb3_frl.kernels.simd import LANES, load, store


@numba.njit
def elementary(x, results):
    for at in range(0, len(x), LANES):
        value = load(x, at)
        sine, cosine = functions.sin_cos(value)
        for index, result in enumerate((sine, cosine, functions.wrap_angle(value), functions.exp(-abs(value)))):
            store(results[index], at, result)


@pytest.mark.parametrize("size", [1, 10, 10_000])
def test_elementary_functions_match_numpy(size):
    x = np.random.default_rng(0).uniform(-size, size, 1000 * LANES).astype(np.float32)
    results, exact = np.empty((4, len(x)), np.float32), x.astype(float)
    elementary(x, results)
    np.testing.assert_allclose(results[:2], [np.sin(exact), np.cos(exact)], rtol=0, atol=2e-7)
    np.testing.assert_allclose(np.exp(1j * results[2].astype(float)), np.exp(1j * exact), rtol=0, atol=5e-7)
    assert np.abs(results[2]).max() < np.pi + 2e-7 * size
    np.testing.assert_allclose(results[3], np.exp(-np.minimum(np.abs(exact), 40)), rtol=3e-7)


@numba.njit
def draws(keys, counter, results):
    store(results, 0, functions.lane_uniforms(keys, counter))
    for lane in range(LANES):
        results[LANES + lane] = functions.uniform(functions.random_bits(keys[lane], counter))


def test_draws_are_splitmix64s_and_the_same_in_lanes():
    first_output = numba.njit(lambda key: functions.random_bits(key, 0))(np.uint64(0))
    assert first_output == 0xE220A8397B1DCDAF
    keys, results = np.random.default_rng(0).integers(2**64, size=LANES, dtype=np.uint64), np.empty(2 * LANES, "f")
    for counter in (0, 3, -1, -40, 5 << 32):
        draws(keys, counter, results)
        assert np.array_equal(results[:LANES], results[LANES:])
