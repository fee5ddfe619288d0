"""Numba kernels. They allocate nothing, release the GIL and know only arrays."""
