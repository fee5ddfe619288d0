"""Reading YAML safely, within limits, with numbers as people mean them, and with duplicate keys refused."""

import os
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from sb3_frl import limits

_TAG = "tag:yaml.org,2002:"
#: What unquoted text stands for. YAML 1.1, which PyYAML follows, has 010 for 8 and 1:30 for 90, and 1e-3 as text.
_PLAIN = {
    "null": re.compile(r"(?i)none|null|~|"),
    "int": re.compile(r"[-+]?(\d[\d_]*|0x[\da-fA-F_]+|0b[01_]+)"),
    "float": re.compile(r"(?i)[-+]?((\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(e[-+]?\d+)?|\.inf)|\.nan"),
}


class _Loader(yaml.SafeLoader):
    _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._depth += 1
        limits.YAML_DEPTH.check(self._depth)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        usual = _TAG + "str" if tag.removeprefix(_TAG) in _PLAIN else tag
        return next((_TAG + name for name, pattern in _PLAIN.items() if pattern.fullmatch(value)), usual)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        text = node.value.replace("_", "")
        return int(text, 10 if text.lstrip("-+").isdigit() else 0)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """A key stays text if its value would read otherwise (1.10, 007, on) or fall together with another's."""
        self.flatten_mapping(node)
        written: dict[Hashable, str] = {}
        for index, (key, item) in enumerate(node.value):
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "str":
                value = self.construct_object(key)
                reads_the_same = value is None or str(value).lower() == key.value.lower()
                if not reads_the_same or written.setdefault(value, key.value) != key.value:
                    node.value[index] = yaml.ScalarNode(_TAG + "str", key.value), item
        return super().construct_mapping(node, deep)


_Loader.add_constructor(_TAG + "int", _Loader.construct_yaml_int)


def _check(root: yaml.Node) -> None:
    """Walk the document as its aliases expand it, before merge keys hide which keys were written twice."""
    stack, count = [(root, 1)], 0
    while stack:
        node, depth = stack.pop()
        count += 1
        limits.YAML_NODES.check(count)
        limits.YAML_DEPTH.check(depth)
        if isinstance(node, yaml.SequenceNode):
            stack += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line + 1
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in lines:
                        raise ValueError(
                            f"line {line}: {key.value!r} is already set on line {lines[key.value]}: keep one"
                        )
                    lines[key.value] = line
                stack += [(key, depth + 1), (value, depth + 1)]


def parse(source: bytes | str, origin: object) -> Any:
    try:
        loader = _Loader(source)
        # Text copied from a web page has no-break spaces, which YAML would take for parts of keys.
        loader.buffer = loader.buffer.replace("\xa0", " ")
        node = loader.get_single_node()
        if node is None:
            return None
        _check(node)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        advice = ": indent with spaces, not tabs" if "'\\t'" in f"{error.problem}" else ""
        raise ValueError(f"{origin}: line {line}: {error.problem}{advice}") from None
    except yaml.YAMLError:
        raise ValueError(f"{origin}: this is not UTF-8 or UTF-16 text: save it as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None


def read(path: str | os.PathLike) -> dict[Any, Any]:
    with Path(path).open("rb") as file:
        source = file.read(limits.YAML_BYTES.most + 1)
    limits.YAML_BYTES.check(max(len(source), Path(path).stat().st_size))
    document = parse(source, path)
    if not isinstance(document, dict):
        raise ValueError(f"{path}: expected lines of the form 'key: value'")
    return document
