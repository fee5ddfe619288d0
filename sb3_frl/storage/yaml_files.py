"""Reading YAML safely, within limits, and with duplicate keys refused."""

import os
from pathlib import Path
from typing import Any

import yaml

from sb3_frl import limits


class _Loader(yaml.SafeLoader):
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        limits.YAML_DEPTH.check(self._depth)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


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
        node = loader.get_single_node()
        if node is None:
            return None
        _check(node)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        advice = ": indent with spaces, not tabs" if "'\\t'" in f"{error.problem}" else ""
        if "\xa0".encode() in (source.encode() if isinstance(source, str) else source):
            advice = ": replace the no-break spaces in it by plain ones"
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
