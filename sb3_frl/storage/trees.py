"""State as nested dicts and lists of numbers, text and arrays. In a file the arrays are tensors."""

from typing import Any

import numpy as np
import torch as th


def to_tensors(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {to_tensors(key): to_tensors(value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(to_tensors, tree))
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "biuf":
        return th.from_numpy(tree.copy())
    if isinstance(tree, np.generic):
        return tree.item()
    if tree is None or type(tree) in (bool, int, float, str):
        return tree
    raise ValueError(
        f"A {type(tree).__name__} cannot be saved: keep only numbers, text, NumPy arrays, lists and dicts in a state"
    )


def to_arrays(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: to_arrays(value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(to_arrays, tree))
    return tree.numpy() if isinstance(tree, th.Tensor) else tree
