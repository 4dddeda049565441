"""YAML, for prompts and for settings: safe to load, and without the traps of YAML 1.1."""

import re
from pathlib import Path
from typing import Any

import yaml

from ppotune.errors import InputError

_MAX_DEPTH = 50
_SPARE_NODES = 10_000
_CHARACTERS_A_NODE = 100
# YAML 1.1 reads 010 as 8 and 1:30 as 90, and a float cannot hold a number of any length.
_MISLEADING_NUMBER = re.compile(r"[-+]?0+[1-7][0-7_]+|.*:.*|.{200,}")


class Dumper(yaml.SafeDumper):
    """Quotes text that the loader would take for a number."""


class _Loader(yaml.SafeLoader):
    """Reads 1e-5 as a number, as YAML 1.2 does. Rejects misleading numbers and duplicate keys."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._budget = _SPARE_NODES + 2 * len(text)

    def construct_document(self, node: yaml.Node) -> Any:
        self._spend(node, 0)
        return super().construct_document(node)

    def _spend(self, node: yaml.Node, depth: int) -> None:
        """Limit depth and size with aliases expanded, as printing or saving would expand them."""
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._budget -= 1 + is_scalar * len(node.value) // _CHARACTERS_A_NODE
        if depth > _MAX_DEPTH:
            raise _fault(f"values are nested more than {_MAX_DEPTH} deep", node)
        if self._budget < 0:
            raise _fault("aliases repeat far more than the file holds", node)
        for entry in () if is_scalar else node.value:
            for child in entry if isinstance(entry, tuple) else [entry]:
                self._spend(child, depth + 1)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        try:
            if kind in ("int", "float") and _MISLEADING_NUMBER.fullmatch(node.value):
                raise _fault(f"{node.value[:40]} is no plain number; as text it needs quotes", node)
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):
            problem = f"{str(node.value)[:40]} is no valid {kind}; as text it needs quotes"
            raise _fault(problem, node) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if (name := str(key.value)) in seen:
                raise _fault(f"{name} stands twice", key)
            seen.add(name)
        return super().construct_mapping(node, deep)


for _side in (_Loader, Dumper):
    _exponent = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    _side.add_implicit_resolver("tag:yaml.org,2002:float", _exponent, list("-+.0123456789"))
Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(str(value)))


def _fault(problem: str, node: yaml.Node) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(None, None, problem, node.start_mark)


def parse_yaml(text: str, path: Path | str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except RecursionError:
        raise InputError(
            f"{path}: values are nested more than {_MAX_DEPTH} deep. Mend the YAML there."
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError) as failure:
        mark = getattr(failure, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(failure, "problem", failure)
        raise InputError(f"{where}: {problem}. Mend the YAML there.") from failure
