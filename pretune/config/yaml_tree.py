"""YAML as a tree of the very text that was typed, with line numbers. Meaning is given later, by declared kinds."""

from dataclasses import dataclass

import yaml

from pretune.errors import InputError, cause_of

MAX_VALUES = 100_000
_MAX_DEPTH = 20


@dataclass(frozen=True)
class Node:
    """A value, and the line that it starts on."""

    value: "str | list[Node] | dict[str, Node] | None"
    """`None` is an explicit `null`. A key with nothing after it holds the empty text."""
    line: int = 0


def parse_yaml(document: bytes | str, source: str, problems: list[str], most_values: int = MAX_VALUES) -> Node:
    """Parse a document. Duplicate keys are added to `problems`; anything worse is raised."""
    values = 0

    def convert(node: yaml.Node, depth: int) -> Node:
        nonlocal values
        values += 1
        if values > most_values or depth > _MAX_DEPTH:
            raise RecursionError
        line = node.start_mark.line + 1
        if isinstance(node, yaml.ScalarNode):
            return Node(None if node.value and node.tag.endswith(":null") else node.value.strip(), line)
        if isinstance(node, yaml.SequenceNode):
            return Node([convert(item, depth + 1) for item in node.value], line)
        mapping: dict[str, Node] = {}
        for key_node, value_node in node.value:
            key, key_line = convert(key_node, depth + 1).value, key_node.start_mark.line + 1
            if not isinstance(key, str):
                problems.append(
                    f"{source}:{key_line}: a key must be a name. Quote null, or text with braces or brackets."
                )
            elif key in mapping:
                problems.append(f"{source}:{key_line}: {key}: duplicate of line {mapping[key].line}. Keep one of them.")
            else:
                mapping[key] = Node(convert(value_node, depth + 1).value, key_line)
        return Node(mapping, line)

    try:
        root = yaml.compose(document, yaml.SafeLoader)
        return Node({}) if root is None else convert(root, 0)
    except RecursionError:
        raise InputError(
            f"{source} expands to more than {most_values:,} values or {_MAX_DEPTH} levels. "
            "Remove the aliases (*name) or brackets that nest."
        ) from None
    except yaml.MarkedYAMLError as error:
        where = f"{source}:{error.problem_mark.line + 1}" if error.problem_mark else source
        cause = ", ".join(filter(None, [error.context, error.problem]))
        remedy = (
            "In double quotes a backslash starts an escape. Write a path with / or in single quotes."
            if "escape" in cause
            else "Use plain spaces, not tabs or no-break spaces, to indent and after each colon. "
            "Quote text that holds {} or a colon, and start a title or any other remark with #."
        )
        raise InputError(f"{where}: not valid YAML: {cause}. {remedy}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not UTF-8 text ({cause_of(error)}). Save it as UTF-8.") from None


def to_node(value: object) -> Node:
    """Return the tree that a Python value would have given, had it been typed."""
    if isinstance(value, dict):
        return Node({str(key): to_node(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return Node([to_node(item) for item in value])
    return Node(None if value is None else str(value).strip())
