"""Elementary functions of vectors, and counter-based random numbers."""

import math
from typing import Any

import numpy as np

from sb3_frl.kernels.jit import inline
from sb3_frl.kernels.simd import maximum, minimum

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_UNIT = np.float32(2.0**-23)


@inline
def tanh(x: Any) -> Any:
    """A minimax rational fit on [-8, 8], within 5e-7 of tanh everywhere in float32."""
    x = minimum(8.0, maximum(-8.0, x))
    u = x * x
    above = 1.0 + u * (0.1344374516 + u * (3.570700844e-3 + u * (2.187975191e-5 + u * 1.520925987e-8)))
    below = 1.0 + u * (0.4677707301 + u * (2.616103705e-2 + u * (3.409819363e-4 + u * 8.513908351e-7)))
    return x * above / below


@inline
def sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * tanh(0.5 * x)


@inline
def sin_cos(x: Any) -> Any:
    """Taylor series, exact in float32 for |x| < 1. Both poles end their episodes at about 0.2."""
    u = x * x
    sine = x * (1.0 + u * (-1 / 6 + u * (1 / 120 + u * (-1 / 5040 + u * (1 / 362880)))))
    cosine = 1.0 + u * (-1 / 2 + u * (1 / 24 + u * (-1 / 720 + u * (1 / 40320 + u * (-1 / 3628800)))))
    return sine, cosine


@inline
def random_bits(key: Any, counter: int) -> Any:
    """Output number `counter` of the SplitMix64 generator that starts at `key`."""
    z = key + np.uint64(counter + 1) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@inline
def uniform(bits: Any) -> Any:
    """A float32 strictly between 0 and 1, from the upper 23 bits."""
    return (np.float32(np.int32(bits >> np.uint64(41))) + np.float32(0.5)) * _UNIT


@inline
def normal(bits: Any) -> Any:
    """A standard normal float32, by Box and Muller."""
    radius = math.sqrt(np.float32(-2.0) * math.log(uniform(bits)))
    return radius * math.cos(np.float32(math.pi) * uniform(bits << np.uint64(23)))
