"""Values as people type them: ``1e-3``, ``none``, ``lin_0.001``, ``"dict(activation_fn=nn.ReLU)"``. No ``eval``."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.utils import LinearSchedule

from sb3_frl.storage.names import resolve

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        names = [keyword.arg for keyword in node.keywords]
        if None not in names and len(set(names)) == len(names):
            return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict) and None not in node.keys:
        return {ast.literal_eval(key): _literal(value) for key, value in zip(node.keys, node.values, strict=True)}  # type: ignore[arg-type]
    if isinstance(node, ast.List | ast.Tuple):
        return (list if isinstance(node, ast.List) else tuple)(map(_literal, node.elts))
    if isinstance(node, ast.Name | ast.Attribute):
        return resolve(ast.unparse(node))
    try:
        return ast.literal_eval(node)
    except ValueError, TypeError:
        raise ValueError(
            f"Cannot read {ast.unparse(node)!r}: only dict(...) with distinct keys, lists, numbers, text and names "
            "such as nn.ReLU are read, and code is never run"
        ) from None


def _parse(text: str) -> Any:
    try:
        return _literal(ast.parse(" ".join(text.splitlines()).strip(), mode="eval").body)
    except SyntaxError, RecursionError, MemoryError:
        raise ValueError(f"Cannot read {text[:80]!r}: write it like dict(net_arch=[64, 64])") from None


def interpret(name: str, value: Any) -> Any:
    """What the value of the setting `name` means. Values that are not text, or hold none, stay as they are."""
    if isinstance(value, np.generic):
        return value.item()
    if name.startswith("env_kwargs.") or (name == "env_kwargs" and not isinstance(value, str)):
        return value  # only the env knows what its text means
    if isinstance(value, Mapping):
        return {key: interpret(str(key), item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(interpret(name, item) for item in value)
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in ("none", "null"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(_NUMBER, text):
        return int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text)
    if match := re.fullmatch(f"lin_({_NUMBER})", text):
        return LinearSchedule(float(match[1]), 0.0, 1.0)
    if (name.endswith("_kwargs") or name == "normalize") and text.startswith(("dict", "{")):
        return interpret(name, _parse(text))
    return resolve(text) if name.endswith(("_fn", "_class")) else value
