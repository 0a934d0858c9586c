"""YAML files as plain data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import Node, ScalarNode, SequenceNode
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from covey.util import written
from covey.util.options import Typed, guess

MOST_BYTES = 250_000
"""Of a file, and of its values with every alias written out."""

_TOO_LARGE = f"it has more than {MOST_BYTES:,} bytes, which is the limit for a YAML file"
_TRUTHS = {"yes": True, "no": False, "on": True, "off": False}  # as in YAML 1.1, which many have learned
_TAG = "tag:yaml.org,2002:"


def read(path: Path, *, lenient: bool = False) -> Any:
    """By YAML 1.2, where ``3e-4`` is a number. A value without quotes is `Written`.

    If `lenient`, as yaml-cpp is, the first of two equal keys or documents counts, tabs are spaces and tags are ignored.
    """
    with path.open("rb") as file:
        if len(data := file.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise ValueError(_TOO_LARGE)
    yaml = YAML(typ="safe", pure=True)
    try:
        root = next(yaml.compose_all(data.replace(b"\t", b" ")), None) if lenient else yaml.compose(data)
        return None if root is None else _Expansion(yaml, lenient).value(root)
    except MarkedYAMLError as error:
        marks = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
        where = " to ".join(f"line {line}" for line in marks)
        raise ValueError(f"{where}: {', '.join(filter(None, (error.context, error.problem)))}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply, or an alias is inside its own anchor") from None
    except (YAMLError, AssertionError) as error:  # The latter is for an unknown version.
        raise ValueError(f"it is not YAML in UTF-8 or UTF-16: {error}") from None


def write(path: Path, data: Any) -> None:
    """So that `read` gives it back."""
    writer = YAML()
    writer.default_flow_style = None
    with path.open("w", encoding="utf-8") as file:
        writer.dump(_quoted(data), file)


def _quoted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {written.meant(key): _quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_quoted(item) for item in value]
    if isinstance(value, written.Written):
        return value.meaning
    if isinstance(value, str):
        is_plain = guess(Typed(value)) == value and value.lower() not in _TRUTHS
        return str(value) if is_plain else DoubleQuotedScalarString(value)
    return float(value) if isinstance(value, float) else value  # Such as numpy's.


class _Expansion:
    """From nodes, among which an alias is its anchor's, to values. It stops as soon as those are too many."""

    def __init__(self, yaml: YAML, lenient: bool) -> None:
        self._yaml, self._lenient, self._room = yaml, lenient, MOST_BYTES
        self._scalars: dict[Node, Any] = {}

    def value(self, node: Node) -> Any:
        self._room -= 1 + (len(node.value) if isinstance(node, ScalarNode) else 0)
        if self._room < 0:
            raise ValueError(f"with its aliases written out, {_TOO_LARGE}")
        if isinstance(node, ScalarNode):
            if node not in self._scalars:
                self._scalars[node] = self._scalar(node)
            return self._scalars[node]
        if node.tag not in (_TAG + "seq", _TAG + "map") and not self._lenient:
            raise _refusal(node, f"only plain values can be read, not {node.tag}")
        return [self.value(each) for each in node.value] if isinstance(node, SequenceNode) else self._mapping(node)

    def _mapping(self, node: Node) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            key, value = self.value(key_node), self.value(value_node)
            if key_node.tag == _TAG + "merge":
                for each in value if isinstance(value, list) else [value]:
                    if not isinstance(each, dict):
                        raise _refusal(key_node, "<< takes a dict, or a list of them")
                    merged = each | merged
            elif isinstance(key, list | dict):
                raise _refusal(key_node, "a key cannot be a list or a dict")
            elif key not in own:
                own[str(key) if isinstance(key, Typed) and key.lower() in _TRUTHS else key] = value
            elif not self._lenient:
                raise _refusal(key_node, f'found duplicate key "{key}"')
        return merged | own

    def _scalar(self, node: ScalarNode) -> Any:
        text, kind = node.value, str(node.tag).removeprefix(_TAG)
        if kind in ("int", "float", "bool", "null"):
            try:
                meaning = self._yaml.constructor.construct_object(node)
            except (ValueError, KeyError, IndexError):
                raise _refusal(node, f"cannot read {text[:40]!r} as {kind}") from None
            return written.scalar(text, meaning) if text else None
        if kind not in ("str", "timestamp", "merge", "value") and not self._lenient:
            raise _refusal(node, f"only plain values can be read, not {node.tag}")
        is_tagged = self._yaml.resolver.resolve(ScalarNode, text, (True, False)) != node.tag
        return text if node.style or is_tagged else written.scalar(text, _TRUTHS.get(text.lower(), text))


def _refusal(node: Node, reason: str) -> ValueError:
    return ValueError(f"line {node.start_mark.line + 1}: {reason}")
