"""A SIMD vector type for Numba.

LLVM's auto-vectoriser does not keep a block of accumulators in registers, which is what makes small matrix
products fast. A ``Vector`` is an LLVM vector of floats with the usual operators; scalars broadcast. Every lane
runs the same instructions, so a lane's result never depends on its position or its neighbours.

Loads and stores take a flat array and an offset, and check nothing.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32

#: How many vector registers there are.
REGISTERS = 32 if _REGISTER_BYTES == 64 else 16
#: float32 lanes of one register.
NARROW = _REGISTER_BYTES // 4
#: float32 lanes of the usual vector: two registers, which hides the latency of dependent instructions.
LANES = 2 * NARROW

_I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(name=f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def repeat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, scalar, _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, lanes), None))


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    """Call the LLVM intrinsic `name` for the vector type among the arguments."""
    vector = next(argument.type for argument in arguments if isinstance(argument.type, ir.VectorType))
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), arguments, **options)


def _lanewise(function: Any, arity: int, emit: Callable[..., Any]) -> Any:
    """Give `function` a meaning for any mix of scalars and at least one vector."""

    def result(*arguments: Any) -> Any:
        return next((argument for argument in arguments if isinstance(argument, Vector)), None)

    typers = {1: lambda a: result(a), 2: lambda a, b: result(a, b), 4: lambda a, b, c, d: result(a, b, c, d)}
    type_callable(function)(lambda _: typers[arity])

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = signature.return_type
        operands = [
            value if kind == vector else repeat(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *operands)

    for position in range(arity):
        lower_builtin(function, *[types.Number] * position, Vector, *[types.Any] * (arity - position - 1))(lower)
    return function


def _new(arity: int, emit: Callable[..., Any]) -> Any:
    return _lanewise(lambda *_: NotImplemented, arity, emit)


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _lanewise(getattr(operator, _name), 2, _arithmetic(_instruction))
    _lanewise(getattr(operator, f"i{_name}"), 2, _arithmetic(_instruction))
_lanewise(operator.neg, 1, lambda builder, a: builder.fneg(a))
_lanewise(abs, 1, lambda builder, a: _call(builder, "fabs", a.type, a))
square_root = _new(1, lambda builder, a: _call(builder, "sqrt", a.type, a))
floor = _new(1, lambda builder, a: _call(builder, "floor", a.type, a))

#: ``if_less(a, b, x, y)`` is x where a < b, and y elsewhere.
if_less = _new(4, lambda builder, a, b, x, y: builder.select(builder.fcmp_ordered("<", a, b), x, y))
#: ``minimum(a, b)`` and ``maximum(a, b)`` give b where either is NaN.
minimum = _new(2, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
maximum = _new(2, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


def _power_of_two(builder: Any, exponent: Any) -> Any:
    # Adding 2^23 + 127 leaves the biased exponent in the lowest bits.
    lanes, biased = exponent.type.count, builder.fadd(exponent, ir.Constant(exponent.type, 2.0**23 + 127))
    integers = ir.VectorType(_I32, lanes)
    return builder.bitcast(builder.shl(builder.bitcast(biased, integers), ir.Constant(integers, 23)), exponent.type)


#: 2^k in float32, for whole k from -126 to 127.
power_of_two = _new(1, _power_of_two)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """The address of ``array[offset]``, for a call that starts with those two arguments."""
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.gep(data, [values[1]], inbounds=True)


def _loader(registers: int) -> Any:
    @intrinsic
    def load(_: Any, array: Any, offset: Any) -> Any:
        vector = Vector(array.dtype, registers * _REGISTER_BYTES * 8 // array.dtype.bitwidth)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind = context.get_value_type(vector)
            return builder.load(
                builder.bitcast(_address(context, builder, signature, values), kind.as_pointer()), align=4
            )

        return vector(array, types.intp), emit

    return load


load = _loader(2)
load_narrow = _loader(1)


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, values), values[2].type.as_pointer())
        builder.store(values[2], address, align=4)

    return (types.void(array, types.intp, vector), emit) if vector.dtype == array.dtype else None


@intrinsic
def fill(_: Any, like: Any, value: Any) -> Any:
    """A vector of the type of `like` with `value` in every lane."""
    return like(like, like.dtype), lambda _, builder, __, values: repeat(builder, values[1], like.lanes)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scalar = values[0].type.element
        return _call(builder, "vector.reduce.fadd", scalar, scalar(-0.0), values[0], fastmath=("reassoc",))

    return vector.dtype(vector), emit


def _bits(builder: Any, chosen: Any) -> Any:
    return builder.zext(builder.bitcast(chosen, ir.IntType(chosen.type.count)), ir.IntType(64))


@intrinsic
def positive(_: Any, vector: Any) -> Any:
    """An integer whose bit i is set if lane i is above zero. So it is 0 if none is."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _bits(builder, builder.fcmp_ordered(">", values[0], ir.Constant(values[0].type, None)))

    return types.int64(vector), emit


@intrinsic
def nonzero(_: Any, vector: Any) -> Any:
    """An integer whose bit i is set unless lane i is zero. NaN is not zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _bits(builder, builder.fcmp_unordered("!=", values[0], ir.Constant(values[0].type, None)))

    return types.int64(vector), emit


@intrinsic
def align_stack(_: Any) -> Any:
    """Put the calling function's frame on a cache line, so that no vector that it spills lies across two."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        slot = cgutils.alloca_once(builder, _I32)
        slot.align = 64
        # An empty instruction uses the slot, or it would be optimised away.
        builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r,~{memory}", [slot], True)

    return types.void(), emit
