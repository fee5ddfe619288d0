"""Libraries that only some features need."""

import importlib
from typing import Any


def missing(feature: str, extra: str) -> ImportError:
    return ImportError(f'{feature} needs an extra: run pip install ".[{extra}]" in the sb3-frl checkout')


def require(module: str, feature: str, extra: str) -> Any:
    """Import a module, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing(feature, extra) from error
