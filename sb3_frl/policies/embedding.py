"""The classes of `portable` in a stock SB3 file, for those who do not have this package.

They are stored as source text. SB3 would store bytecode, which only the same version of Python can run.
"""

import inspect
from typing import Any

from sb3_frl.policies import portable

#: No such module exists, so SB3 stores these classes whole when a model that was loaded is saved again.
_MODULE = "embedded_policy_parts"
_DEFINITION = "exec(source, scope) or scope[name]"


class Embedded:
    """Stands for a class of `portable` until it is pickled. Unpickling gives a class that is defined anew."""

    def __init__(self, cls: type) -> None:
        self.__name__, self.__module__ = cls.__name__, _MODULE

    def __reduce__(self) -> tuple[Any, ...]:
        names = {"source": inspect.getsource(portable), "scope": {"__name__": _MODULE}, "name": self.__name__}
        return eval, (_DEFINITION, names)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        define, arguments = self.__reduce__()
        return define(*arguments)(*args, **kwargs)


def is_embedded(candidate: object, cls: type) -> bool:
    return (getattr(candidate, "__module__", None), getattr(candidate, "__name__", None)) == (_MODULE, cls.__name__)
