"""The decorators that compile and cache kernels."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numba

_HERE = Path(__file__).parent
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
_CALLEES = "jit", "simd", "functions", "mlp", "lanes", "heads", "moments", "rows"


def digest(files: Iterable[Path]) -> str:
    """A digest of files that hold callees: Numba's cache sees edits only to a kernel's own file."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:8]


_DIGEST = digest(_HERE / f"{name}.py" for name in _CALLEES)


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile a function that Python calls, and cache it on disk where a folder is writable."""
    function.__qualname__ += f"_{_DIGEST}"
    compiled = numba.njit(**_OPTIONS | options, no_cfunc_wrapper=True)(function)
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


def summing_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel whose sums may be reordered, which lets them vectorise. NaN and infinity keep their meaning."""
    return kernel(function, fastmath={"reassoc", "contract"})


def helper(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return numba.njit(**_OPTIONS | options, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper that is always inlined, so that its vectors stay in registers."""
    return helper(function, forceinline=True)


def allocating(decorator: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel` or `helper`, for a function that makes arrays. Counting references to them slows inner loops down."""
    return functools.partial(decorator, _nrt=True)
