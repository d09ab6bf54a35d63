"""YAML 1.2, in which `2e-4` is a number and a key given twice is an error, within limits on its size."""

from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from arena_ray.errors import InputError

MAX_CHARACTERS = 2_000_000
MAX_VALUES = 200_000


class _Constructor(SafeConstructor):
    """YAML's safe constructor, except that a date that does not exist stays text."""

    def date_or_text(self, node: Node) -> Any:
        """`2025-13-01` looks like a date and is none."""
        try:
            return self.construct_yaml_timestamp(node)
        except ValueError:
            return node.value


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.date_or_text)


def parse(text: str, origin: object) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{origin} has more than {MAX_CHARACTERS:,} characters")
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        if (document := yaml.compose(text)) is None:
            return None
        _require_small(document, origin)
        return yaml.constructor.construct_document(document)
    except (YAMLError, RecursionError, ValueError, KeyError, TypeError) as error:  # the last three: a tag that misfits
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(f"{origin}{f', line {mark.line + 1}' if mark else ''}: {problem}") from error


def _require_small(document: Node, origin: object) -> None:
    """Aliases and merge keys can make a short file enormous, or endless. So it is counted before it is built."""
    waiting, count = [document], 1
    while waiting:
        node = waiting.pop()
        if isinstance(node, MappingNode):
            waiting += [value for _, value in node.value]
            waiting += [key for key, _ in node.value]
        elif isinstance(node, SequenceNode):
            waiting += node.value
        count += len(node.value) if isinstance(node, MappingNode | SequenceNode) else 0
        if count > MAX_VALUES:
            raise InputError(f"{origin} holds more than {MAX_VALUES:,} values")
