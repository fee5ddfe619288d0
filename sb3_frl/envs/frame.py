"""What ``self`` is in a `CompiledEnv`'s machine code: a pointer to a frame of 64-bit words.

A frame holds the random key, the address of the site's table, the state variables, and a Box action.
A table holds a word for each constant number. For an array it holds the offset of the values, then the shape.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, lower_setattr_generic
from numba.np.arrayobj import populate_array

from sb3_frl.kernels.functions import random_bits, skip, uniform_double

KEY, TABLE, STATE = range(3)
WORD = ir.IntType(64)
_GENERATOR = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")


class Variable(NamedTuple):
    """A state variable, from this word of the frame on."""

    name: str
    word: int
    dtype: str
    shape: tuple[int, ...]


class Constant(NamedTuple):
    """A constant, at this word of the table."""

    name: str
    word: int
    dtype: str
    ndim: int


def n_words(nbytes: int) -> int:
    return -(-nbytes // 8)


def pack(values: Mapping[str, np.ndarray]) -> tuple[tuple[Constant, ...], np.ndarray]:
    """The layout and the table of a site's constants."""
    layout, header, body = [], b"", b""
    header_size = sum(1 + array.ndim for array in values.values())
    for name, array in values.items():
        layout.append(Constant(name, len(header) // 8, array.dtype.name, array.ndim))
        content = array.tobytes().ljust(8 * n_words(array.nbytes), b"\0")
        if array.ndim:
            header += np.array([header_size + len(body) // 8, *array.shape], np.int64).tobytes()
            body += content
        else:
            header += content
    return tuple(layout), np.frombuffer(bytearray(header + body))


class Frame(types.Type):
    """Each compiled class gets a subclass, to which its methods are added."""

    def __init__(self, name: str, fields: tuple[Variable | Constant, ...], static: Mapping[str, Any]) -> None:
        self.fields, self.static = {field.name: field for field in fields}, static
        super().__init__(name)

    @property
    def key(self) -> int:
        return id(self)


def _field_type(field: Variable | Constant) -> types.Type:
    element = numba.from_dtype(np.dtype(field.dtype))
    ndim = len(field.shape) if isinstance(field, Variable) else field.ndim
    return types.Array(element, ndim, "C", readonly=isinstance(field, Constant)) if ndim else element


@infer_getattr
class _Attributes(AttributeTemplate):
    key = Frame

    def generic_resolve(self, frame: Frame, name: str) -> types.Type:
        if name in frame.fields:
            return _field_type(frame.fields[name])
        if name in frame.static:
            return self.context.resolve_value_type(frame.static[name])
        if name == "np_random":
            return _GENERATOR
        raise TypingError(f"self.{name} is not a state variable, a number, an array of numbers or a method.")


def word(builder: Any, start: Any, index: int) -> Any:
    return builder.gep(start, [WORD(index)])


def array_at(context: Any, builder: Any, kind: types.Array, start: Any, shape: list[Any]) -> Any:
    array, size = context.make_array(kind)(context, builder), context.get_abi_sizeof(context.get_data_type(kind.dtype))
    strides = [WORD(size)]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.bitcast(start, array.data.type)
    populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
    return array._getvalue()


def _draws(context: Any, builder: Any, frame: Any) -> Any:
    """A NumPy ``Generator`` on SplitMix64, whose state is the frame's key. Numba has its distributions."""
    bits = cgutils.create_struct_proxy(types.NumPyRandomBitGeneratorType("bit_generator"))(context, builder)
    bits.state = builder.ptrtoint(word(builder, frame, KEY), WORD)
    for name, kind, convert in [
        ("uint64", types.uint64, lambda key: random_bits(key, 0)),
        ("uint32", types.uint32, lambda key: np.uint32(random_bits(key, 0))),
        ("double", types.float64, lambda key: uniform_double(random_bits(key, 0))),
    ]:
        signature = ir.FunctionType(context.get_value_type(kind), [WORD])
        function = cgutils.get_or_insert_function(builder.module, signature, f"sb3_frl_next_{name}")
        if function.is_declaration:
            function.linkage, inner = "internal", ir.IRBuilder(function.append_basic_block())
            place = inner.inttoptr(function.args[0], WORD.as_pointer())
            key = inner.load(place)
            inner.store(_quietly(context, inner, lambda key: skip(key, 1), types.uint64, key), place)
            inner.ret(_quietly(context, inner, convert, kind, key))
        setattr(bits, f"fnptr_next_{name}", builder.ptrtoint(function, WORD))
    generator = cgutils.create_struct_proxy(_GENERATOR)(context, builder)
    generator.bit_generator = bits._getvalue()
    return generator._getvalue()


def _quietly(context: Any, builder: Any, function: Any, result: types.Type, key: Any) -> Any:
    """Call a Python function of a key, which raises nothing."""
    signature = result(types.uint64)
    compiled = context.compile_subroutine(builder, function, signature)
    return context.call_internal_no_propagate(builder, compiled.fndesc, signature, [key])[1]


def _scalar_at(context: Any, builder: Any, kind: types.Type, place: Any) -> Any:
    return builder.bitcast(place, context.get_data_type(kind).as_pointer())


@lower_getattr_generic(Frame)
def _get(context: Any, builder: Any, kind: Frame, frame: Any, name: str) -> Any:
    if name not in kind.fields:
        return context.get_dummy_value() if name in kind.static else _draws(context, builder, frame)
    field = kind.fields[name]
    result = _field_type(field)
    if isinstance(field, Variable):
        place, shape = word(builder, frame, field.word), [WORD(length) for length in field.shape]
    else:
        table = builder.inttoptr(builder.load(word(builder, frame, TABLE)), WORD.as_pointer())
        place = word(builder, table, field.word)
        shape = [builder.load(word(builder, place, 1 + axis)) for axis in range(field.ndim)]
        place = builder.gep(table, [builder.load(place)]) if shape else place
    if shape:
        return array_at(context, builder, result, place, shape)
    return context.unpack_value(builder, result, _scalar_at(context, builder, result, place))


@lower_setattr_generic(Frame)
def _set(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    field = signature.args[0].fields[name]
    kind, place = _field_type(field), word(builder, values[0], field.word)
    value = context.cast(builder, values[1], signature.args[1], kind)
    context.pack_value(builder, kind, value, _scalar_at(context, builder, kind, place))
