"""Scratch memory for kernels: aligned to a cache line, and reused within a thread."""

import threading
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64
_LOCAL = threading.local()


def aligned_zeros(size: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    itemsize = np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT // itemsize, dtype)
    start = -memory.ctypes.data % _ALIGNMENT // itemsize
    return memory[start : start + size]


def scratch(name: str, size: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """A flat array of arbitrary content, valid until this thread next asks for the same name."""
    buffers: dict[Any, np.ndarray] = _LOCAL.__dict__
    key = (name, dtype)
    if key not in buffers or len(buffers[key]) < size:
        buffers[key] = aligned_zeros(size, dtype)
    return buffers[key][:size]
