"""Settings as a model shows them: a change in place would be saved, and yet not take effect."""

from typing import Any, NoReturn


class FrozenDict(dict[Any, Any]):
    """Its copies are plain dicts."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("A model's settings cannot be changed in place: save it, and pass the change to load")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


def frozen(value: Any) -> Any:
    """A copy whose dicts, at any depth, refuse changes."""
    if isinstance(value, dict):
        return FrozenDict({key: frozen(item) for key, item in value.items()})
    return list(map(frozen, value)) if type(value) is list else value
