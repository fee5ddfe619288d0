"""Elementary functions of vectors, and counter-based random numbers."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sb3_frl.kernels.jit import inline
from sb3_frl.kernels.simd import LANES, Vector, floor, if_less, maximum, minimum, power_of_two, repeat

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIXING = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))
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
def exp(x: Any) -> Any:
    """Within 3e-7 of its size, for x <= 0. It stays at e^-40 below -40, far from the slow subnormal numbers."""
    x = maximum(-40.0, x)
    k = floor(x * (1 / math.log(2)) + 0.5)
    r = x - k * 0.693359375 + k * 2.12194440e-4
    return power_of_two(k) * (
        1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    )


@inline
def clip(x: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN."""
    return minimum(high, maximum(low, x))


@inline
def small_sin_cos(x: Any) -> Any:
    """Taylor series, exact in float32 for |x| < 1."""
    u = x * x
    sine = x * (1.0 + u * (-1 / 6 + u * (1 / 120 + u * (-1 / 5040 + u * (1 / 362880)))))
    cosine = 1.0 + u * (-1 / 2 + u * (1 / 24 + u * (-1 / 720 + u * (1 / 40320 + u * (-1 / 3628800)))))
    return sine, cosine


@inline
def _minus_quarter_turns(x: Any, count: Any) -> Any:
    """x - count pi / 2, with pi / 2 in three parts, whose first two multiply without rounding (Cody and Waite)."""
    return x - count * 1.5703125 - count * 4.837512969970703125e-4 - count * 7.54978995489188e-8


@inline
def wrap_angle(x: Any) -> Any:
    """The same angle between -pi and pi."""
    return _minus_quarter_turns(x, 4.0 * floor(x * (0.5 / math.pi) + 0.5))


@inline
def sin_cos(x: Any) -> Any:
    """Within 2e-7 for |x| < 10,000."""
    quarters = floor(x * (2 / math.pi) + 0.5)
    sine, cosine = small_sin_cos(_minus_quarter_turns(x, quarters))
    halves = floor(0.5 * quarters)
    odd, sign = quarters - 2.0 * halves, 1.0 - 2.0 * (halves - 2.0 * floor(0.5 * halves))
    return sign * if_less(0.0, odd, cosine, sine), sign * if_less(0.0, odd, -sine, cosine)


@inline
def skip(key: Any, count: int) -> Any:
    """The key whose output number i is this key's output number `count` + i."""
    return key + np.uint64(count) * _GOLDEN


@inline
def random_bits(key: Any, counter: int) -> Any:
    """Output number `counter` of the SplitMix64 generator that starts at `key`."""
    z = skip(key, counter + 1)
    for shift, factor in _MIXING:
        z = (z ^ (z >> np.uint64(shift))) * factor
    return z ^ (z >> np.uint64(31))


@inline
def uniform(bits: Any) -> Any:
    """A float32 strictly between 0 and 1, from the upper 23 bits."""
    return (np.float32(np.int32(bits >> np.uint64(41))) + np.float32(0.5)) * _UNIT


@inline
def uniform_double(bits: Any) -> Any:
    """A float64 from 0 up to but without 1, from the upper 53 bits."""
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


@inline
def normal(bits: Any) -> Any:
    """A standard normal float32, by Box and Muller."""
    radius = math.sqrt(np.float32(-2.0) * math.log(uniform(bits)))
    return radius * math.cos(np.float32(math.pi) * uniform(bits << np.uint64(23)))


@intrinsic
def lane_uniforms(_: Any, keys: Any, counter: Any) -> Any:
    """``uniform(random_bits(key, counter))`` for LANES keys, as a vector."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words, floats = ir.VectorType(ir.IntType(64), LANES), ir.VectorType(ir.FloatType(), LANES)
        z = builder.load(_words_at(context, builder, keys, values[0]), align=8)
        z = builder.add(z, _steps(builder, builder.add(values[1], values[1].type(1))))
        for shift, factor in _MIXING:
            z = builder.mul(builder.xor(z, builder.lshr(z, words(shift))), words(int(factor)))
        # SplitMix64's last step leaves the upper 31 bits as they are.
        upper = builder.trunc(builder.lshr(z, words(41)), ir.VectorType(ir.IntType(32), LANES))
        return builder.fmul(builder.fadd(builder.sitofp(upper, floats), floats(0.5)), floats(float(_UNIT)))

    return Vector(types.float32, LANES)(keys, types.intp), emit


@intrinsic
def skip_lanes(_: Any, keys: Any, count: Any) -> Any:
    """`skip` LANES keys, in place."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        place = _words_at(context, builder, keys, values[0])
        builder.store(builder.add(builder.load(place, align=8), _steps(builder, values[1])), place, align=8)

    return types.void(keys, types.intp), emit


def _words_at(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(data, ir.VectorType(ir.IntType(64), LANES).as_pointer())


def _steps(builder: Any, count: Any) -> Any:
    return repeat(builder, builder.mul(count, count.type(int(_GOLDEN))), LANES)
