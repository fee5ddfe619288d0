"""Numba's compiler for users' code: it keeps Python's checks, and finds the line at fault."""

import operator
import re
from typing import Any

from numba import types
from numba.core import compiler, ir

from sb3_frl.envs.frame import Frame
from sb3_frl.envs.snapshot import error_at
from sb3_frl.errors import CompileError

#: What each kind of state variable holds without loss.
_HOLDS = {"bool": (types.Boolean,), "int64": (types.Boolean, types.Integer, types.IntEnumMember)}


def checking_options(failures: dict[object, CompileError]) -> dict[str, Any]:
    """Options for ``njit``. Functions that fail are entered in `failures`, callees before their callers."""

    class Compiler(compiler.Compiler):
        def compile_extra(self, function: Any) -> Any:
            try:
                result = super().compile_extra(function)
                _check_assignments(self.state)
                _check_operators(self.state)
            except Exception as error:
                failures.setdefault(function, _located(error, function))
                raise
            failures.pop(function, None)  # Numba tries several types of arguments
            return result

    return {"pipeline_class": Compiler, "boundscheck": True, "error_model": "python", "no_cpython_wrapper": True}


def _check_assignments(state: Any) -> None:
    """Numba would round a float down to fit an int, where Python keeps the float."""
    for block in state.func_ir.blocks.values():
        for statement in block.find_insts(ir.SetAttr):
            target, value = (state.typemap[name.name] for name in (statement.target, statement.value))
            dtype = target.fields[statement.attr].dtype if isinstance(target, Frame) else None
            if dtype in _HOLDS and not isinstance(value, _HOLDS[dtype]):
                problem = f"self.{statement.attr} is declared as {dtype}, but gets {types.unliteral(value)} here."
                raise error_at(statement.loc.filename, statement.loc.line, problem)


def _check_operators(state: Any) -> None:
    """Numba makes 0 of 2 ** -1. It makes 2 of True + True, which in Python depends on whether they are NumPy's."""
    for block in state.func_ir.blocks.values():
        for expression in (each for kind in ("binop", "inplace_binop") for each in block.find_exprs(kind)):
            function = expression.fn if expression.op == "binop" else expression.immutable_fn
            left, right = (state.typemap[name.name] for name in (expression.lhs, expression.rhs))
            whole = isinstance(left, types.Integer) and isinstance(right, types.Integer)
            if function is operator.pow and whole and getattr(right, "literal_value", -1) < 0:
                problem = "An int to a power that may be negative differs from Python's: write float(base) ** exponent."
            elif function is operator.add and isinstance(left, types.Boolean) and isinstance(right, types.Boolean):
                problem = "The sum of two truth values may differ from Python's: write int(a) + int(b)."
            else:
                continue
            raise error_at(expression.loc.filename, expression.loc.line, problem)


def _located(error: Exception, function: Any) -> CompileError:
    if isinstance(error, CompileError):
        return error
    text, code = re.sub(r"\x1b\[[\d;]*m", "", str(error)), function.__code__
    lines = re.findall(rf"{re.escape(code.co_filename)} \((\d+)\)", text)
    line = getattr(getattr(error, "loc", None), "line", None) or int(lines[0] if lines else code.co_firstlineno)
    remarks = re.split(r"\n+(?:File |During: |There are \d+ candidate)", text)[0].splitlines()
    problem = " ".join(remark.strip() for remark in remarks if remark.strip() and not remark.startswith("Failed in "))
    if "readonly array" in problem and "setitem" in problem:
        problem = "Constants are read-only: an array that changes belongs in state_variables."
    elif "super" in code.co_names:
        problem += " In place of super().method(...), write Parent.method(self, ...)."
    return error_at(code.co_filename, line, problem[:600])
