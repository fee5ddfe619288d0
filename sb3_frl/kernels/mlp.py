"""Forward and backward passes of a multilayer perceptron, with samples along the SIMD axis.

``parameters`` is flat and in torch's order: each layer's weights (row-major), then its biases.
``shape`` is ``[hidden activation, output activation, first weight's offset, one-hot, inputs, width, ..., outputs]``.
``units`` holds one row of `stride` samples for each input, hidden unit and output, in that order.
If the inputs are one-hot, the first row holds the number of the input that is 1, and the other input rows are not used.

Indices are cast to unsigned, which spares the test for a negative index.
"""

from typing import Any

import numpy as np

from sb3_frl.kernels.functions import tanh
from sb3_frl.kernels.jit import helper, inline, kernel
from sb3_frl.kernels.simd import LANES, NARROW, REGISTERS, fill, if_less, load, load_narrow, maximum, store, total

IDENTITY, RELU, TANH = 0, 1, 2
#: Places in ``shape``: 1 if the inputs are one-hot, and where the layer sizes start.
ONE_HOT, SIZES = 3, 4


@inline
def _activate(x: Any, activation: int) -> Any:
    if activation == RELU:
        return maximum(0.0, x)
    if activation == TANH:
        return tanh(x)
    return x


@inline
def through(gradient: Any, output: Any, activation: int) -> Any:
    """Carry a gradient back through the activation that gave `output`."""
    if activation == RELU:
        return if_less(0.0, output, gradient, 0.0)
    if activation == TANH:
        return gradient * (1.0 - output * output)
    return gradient


@inline
def four(first: int, count: int) -> Any:
    """Four row numbers from `first` on. Past the end the last row repeats, so that any count works."""
    return first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)


@inline
def add_products(sums: Any, weights: Any, rows: Any, step: int, units: Any, at: int, stride: int, count: int) -> Any:
    """Add to four sums the `count` vectors from ``units[at]`` on, each times a weight of that sum's row."""
    a, b, c, d = sums
    for k in range(count):
        x, j = load(units, at + k * stride), k * step
        a += x * weights[np.uint64(rows[0] + j)]
        b += x * weights[np.uint64(rows[1] + j)]
        c += x * weights[np.uint64(rows[2] + j)]
        d += x * weights[np.uint64(rows[3] + j)]
    return a, b, c, d


@helper
def _look_up(
    parameters: Any, weights: int, units: Any, n_in: int, n_out: int, stride: int, samples: int, activation: int
) -> None:
    """The first layer for one-hot inputs, which picks one weight for each unit."""
    for s in range(samples):
        at, target = weights + int(units[np.uint64(s)]), n_in * stride + s
        for o in range(n_out):
            units[np.uint64(target + o * stride)] = parameters[np.uint64(at + o * n_in)]
    for o in range(n_out):
        bias = parameters[np.uint64(weights + n_in * n_out + o)]
        for at in range((n_in + o) * stride, (n_in + o) * stride + samples, LANES):
            store(units, at, _activate(load(units, at) + bias, activation))


@helper
def _look_up_gradient(
    gradient: Any, weights: int, units: Any, n_in: int, n_out: int, stride: int, samples: int
) -> None:
    for s in range(samples):
        at, target = weights + int(units[np.uint64(s)]), n_in * stride + s
        for o in range(n_out):
            gradient[np.uint64(at + o * n_in)] += units[np.uint64(target + o * stride)]
    for o in range(n_out):
        sums = fill(load(units, 0), 0.0)
        for s in range(0, samples, LANES):
            sums += load(units, (n_in + o) * stride + s)
        gradient[np.uint64(weights + n_in * n_out + o)] += total(sums)


@helper
def forward(parameters: Any, shape: Any, units: Any, stride: int, samples: int) -> int:
    """Compute all units from the input rows, and return the offset of the first output row."""
    weights, source, like = shape[2], 0, load(units, 0)
    for layer in range(SIZES, len(shape) - 1):
        n_in, n_out = shape[layer], shape[layer + 1]
        activation = shape[1] if layer == len(shape) - 2 else shape[0]
        biases, target = weights + n_in * n_out, source + n_in * stride
        if layer == SIZES and shape[ONE_HOT]:
            _look_up(parameters, weights, units, n_in, n_out, stride, samples, activation)
            weights, source = biases + n_out, target
            continue
        for s in range(0, samples, LANES):
            for first in range(0, n_out, 4):
                i, j, k, m = four(first, n_out)
                sums = (
                    fill(like, parameters[np.uint64(biases + i)]),
                    fill(like, parameters[np.uint64(biases + j)]),
                    fill(like, parameters[np.uint64(biases + k)]),
                    fill(like, parameters[np.uint64(biases + m)]),
                )
                rows = (weights + i * n_in, weights + j * n_in, weights + k * n_in, weights + m * n_in)
                a, b, c, d = add_products(sums, parameters, rows, 1, units, source + s, stride, n_in)
                store(units, target + i * stride + s, _activate(a, activation))
                store(units, target + j * stride + s, _activate(b, activation))
                store(units, target + k * stride + s, _activate(c, activation))
                store(units, target + m * stride + s, _activate(d, activation))
        weights, source = biases + n_out, target
    return source


@inline
def _add_scaled(sums: Any, scale: Any, x: Any) -> Any:
    return sums[0] + scale * x[0], sums[1] + scale * x[1], sums[2] + scale * x[2], sums[3] + scale * x[3]


@inline
def load_four(units: Any, at: int, rows: Any, stride: int) -> Any:
    return (
        load_narrow(units, at + rows[0] * stride),
        load_narrow(units, at + rows[1] * stride),
        load_narrow(units, at + rows[2] * stride),
        load_narrow(units, at + rows[3] * stride),
    )


@inline
def _add_totals(gradient: Any, at: int, sums: Any, count: int) -> None:
    gradient[np.uint64(at)] += total(sums[0])
    if count > 1:
        gradient[np.uint64(at + 1)] += total(sums[1])
    if count > 2:
        gradient[np.uint64(at + 2)] += total(sums[2])
    if count > 3:
        gradient[np.uint64(at + 3)] += total(sums[3])


@helper
def _layer_gradient(
    gradient: Any, weights: int, units: Any, source: int, n_in: int, n_out: int, stride: int, samples: int
) -> None:
    """Add one layer's gradient. Its output rows, which follow its input rows, hold the deltas."""
    target = source + n_in * stride
    zero = fill(load_narrow(units, 0), 0.0)
    zeros = (zero, zero, zero, zero)
    for o in range(0, n_out, 4):
        outputs = four(o, n_out)
        for i in range(0, n_in, 4):
            inputs = four(i, n_in)
            a, b, c, d = zeros, zeros, zeros, zeros
            for s in range(0, samples, NARROW):
                x, delta = load_four(units, source + s, inputs, stride), load_four(units, target + s, outputs, stride)
                a, b = _add_scaled(a, delta[0], x), _add_scaled(b, delta[1], x)
                if REGISTERS > 16:
                    c, d = _add_scaled(c, delta[2], x), _add_scaled(d, delta[3], x)
            if REGISTERS <= 16 and o + 2 < n_out:  # sixteen sums at once would spill
                for s in range(0, samples, NARROW):
                    x = load_four(units, source + s, inputs, stride)
                    delta = load_four(units, target + s, outputs, stride)
                    c, d = _add_scaled(c, delta[2], x), _add_scaled(d, delta[3], x)
            at = weights + o * n_in + i
            _add_totals(gradient, at, a, n_in - i)
            if o + 1 < n_out:
                _add_totals(gradient, at + n_in, b, n_in - i)
            if o + 2 < n_out:
                _add_totals(gradient, at + 2 * n_in, c, n_in - i)
            if o + 3 < n_out:
                _add_totals(gradient, at + 3 * n_in, d, n_in - i)
        a = zeros
        for s in range(0, samples, NARROW):
            a = _add_scaled(a, 1.0, load_four(units, target + s, outputs, stride))
        _add_totals(gradient, weights + n_in * n_out + o, a, n_out - o)


@helper
def backward(parameters: Any, shape: Any, units: Any, stride: int, samples: int, target: int, gradient: Any) -> None:
    """Add to `gradient` the sum over samples, given deltas in the output rows at `target`. Overwrites hidden rows."""
    weights, activation = len(parameters), shape[0]
    zero = fill(load(units, 0), 0.0)
    for layer in range(len(shape) - 2, SIZES - 1, -1):
        n_in, n_out = shape[layer], shape[layer + 1]
        weights -= (n_in + 1) * n_out
        source = target - n_in * stride
        if layer == SIZES and shape[ONE_HOT]:
            _look_up_gradient(gradient, weights, units, n_in, n_out, stride, samples)
        else:
            _layer_gradient(gradient, weights, units, source, n_in, n_out, stride, samples)
        if layer == SIZES:
            return
        for s in range(0, samples, LANES):
            for first in range(0, n_in, 4):
                i, j, k, m = four(first, n_in)
                rows, at = (weights + i, weights + j, weights + k, weights + m), source + s
                a, b, c, d = add_products(
                    (zero, zero, zero, zero), parameters, rows, n_in, units, target + s, stride, n_out
                )
                a = through(a, load(units, at + i * stride), activation)
                b = through(b, load(units, at + j * stride), activation)
                c = through(c, load(units, at + k * stride), activation)
                d = through(d, load(units, at + m * stride), activation)
                store(units, at + i * stride, a)
                store(units, at + j * stride, b)
                store(units, at + k * stride, c)
                store(units, at + m * stride, d)
        target = source


@kernel
def evaluate(parameters: Any, shape: Any, inputs: Any, outputs: Any, units: Any) -> None:
    """Fill `outputs` (samples, outputs) from `inputs` (samples, inputs). `units` has LANES samples a row."""
    store(units, 0, fill(load(units, 0), 0.0))
    for start in range(0, len(inputs), LANES):
        count = min(LANES, len(inputs) - start)
        for s in range(count):
            for i in range(inputs.shape[1]):
                units[np.uint64(i * LANES + s)] = inputs[np.uint64(start + s), np.uint64(i)]
        at = forward(parameters, shape, units, np.intp(LANES), np.intp(LANES))
        for s in range(count):
            for o in range(outputs.shape[1]):
                outputs[np.uint64(start + s), np.uint64(o)] = units[np.uint64(at + o * LANES + s)]
