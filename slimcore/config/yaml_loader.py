"""The YAML loader for all input files. Errors never quote a value, as a sweep file may contain a password."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from slimcore.data.text import read_text
from slimcore.errors import SlimError

MAX_FILE_MIB = 2
MAX_DEPTH = 32
MAX_VALUES = 200_000
"""Counted with every alias expanded."""

_TAG_PREFIX = "tag:yaml.org,2002:"
_KNOWN_TAGS = {_TAG_PREFIX + name for name in ("map", "seq", "str", "int", "float", "bool", "null", "merge")}
_DECIMAL_PATTERN = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})")
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x85\xa0\u2028\u2029]")

KeyPath = tuple[str, ...]
"""The keys from the document root to a value. A list item's key is its index."""


class _Loader(yaml.CSafeLoader):
    """Parses `1e-3` as a float. YAML 1.1 requires `1.0e-3`."""


_Loader.add_implicit_resolver(
    _TAG_PREFIX + "float",
    re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$"),
    list("-+.0123456789"),
)


@dataclass(frozen=True)
class YamlDocument:
    """A parsed YAML mapping, with the line number of each key path."""

    path: Path
    values: dict[str, Any]
    lines: dict[KeyPath, int]

    def format_location(self, *keys: str) -> str:
        """Return `file:line` of `keys` or of its nearest existing ancestor, or else only the file."""
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return f"{self.path}:{self.lines[keys]}" if keys else str(self.path)


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a YAML mapping. Class names, under `names`, are kept as strings."""
    return read_document(path, as_text=("names",)).values


def read_document(
    path: Path, *, as_text: Collection[str] = (), paths: Collection[str] = (), text_keys: Collection[str] = ()
) -> YamlDocument:
    """Read a YAML mapping with its line numbers.

    Args:
        path: The file.
        as_text: Dotted keys under which scalars such as `no` and `1.10` are kept as strings.
        paths: Like `as_text`. Control characters from escapes in double quotes are also rejected.
        text_keys: Dotted keys of mappings whose own keys are kept as strings, as the top level's are.

    Raises:
        SlimError: The file is unreadable, invalid, not a mapping or over a size limit.
    """
    # Comments may be in any encoding. `_normalize_node` rejects undecodable values.
    text = read_text(path, max_mib=MAX_FILE_MIB, errors="replace")
    return _parse_document(path, text, as_text, paths, text_keys)


def read_value(text: str, source: str) -> Any:
    """Parse `text` as one YAML value, such as `1e-3` or `[8, 16]`. `source` identifies it in errors."""
    return _parse_document(Path(source), f"value: {text}", (), (), ()).values["value"]


def _parse_document(
    path: Path, text: str, as_text: Collection[str], paths: Collection[str], text_keys: Collection[str]
) -> YamlDocument:
    root = _parse_nodes(path, text)
    if root is None:
        return YamlDocument(path, {}, {})
    if not isinstance(root, yaml.MappingNode):
        raise _create_error(path, root, "expected `key: value` lines. Put a space after each colon.")
    for count, node in enumerate(_walk_nodes(path, root)):
        if count > MAX_VALUES:
            raise _create_error(
                path, node, f"aliases expand to over {MAX_VALUES:,} values. Use fewer of them."
            )
        _normalize_node(path, node)
    _mark_keys_as_strings(root)
    lines = {}
    for keys, start_node, value in _iterate_entries(root):
        lines[keys] = start_node.start_mark.line + 1
        if (
            keys[0] in paths
            and getattr(value, "style", None) == '"'
            and _CONTROL_CHARACTER_PATTERN.search(value.value)
        ):
            raise _create_error(
                path,
                value,
                "in double quotes, `\\t` and similar sequences are escapes. Write the path with `/`.",
            )
        if value.tag != _TAG_PREFIX + "null" and ".".join(keys) in (*as_text, *paths):
            _mark_as_string(value)
        if isinstance(value, yaml.MappingNode) and ".".join(keys) in text_keys:
            _mark_keys_as_strings(value)
    try:
        return YamlDocument(path, _Loader("").construct_document(root), lines)
    except (yaml.YAMLError, ValueError, LookupError):
        raise SlimError(
            f"{path}: a value is invalid for its `!!` tag or `<<` merge. Write the value explicitly."
        ) from None


def _parse_nodes(path: Path, text: str) -> yaml.Node | None:
    try:
        # Composing recurses in C, so the depth is checked on the flat events first.
        depth = 0
        for count, event in enumerate(yaml.parse(text, _Loader)):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_DEPTH:
                raise _create_depth_error(path, event)
            if count > MAX_VALUES:
                raise _create_error(
                    path, event, f"over {MAX_VALUES:,} values. Check that it is the right file."
                )
        return yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # `error.problem` is a fixed phrase of libyaml, whereas `str(error)` could quote the line.
        is_unterminated = error.problem in ("could not find expected ':'", "found unexpected end of stream")
        mark = error.context_mark if is_unterminated else error.problem_mark
        line = mark.line + 1 if mark else 1
        raise SlimError(
            f"{path}:{line}: not valid YAML ({error.problem}). {_suggest_syntax_fix(text, line)}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise SlimError(f"{path}:{line}: a control character, or UTF-16. Save it as plain UTF-8.") from None


def _suggest_syntax_fix(text: str, line: int) -> str:
    """Suggest a fix for `line` or the previous one, as the parser often reports an error one line late."""
    for line_number, content in list(enumerate(text.splitlines(), 1))[max(0, line - 2) : line]:
        if content.startswith("```"):
            return f"Line {line_number} is a Markdown fence. Remove it."
        if re.match(r" *\w+(:[^\s:]|\uff1a| *=)", content):
            return f"Line {line_number} needs a plain colon and a space after its key."
        if re.search(r"^ *[\t\xa0]|:\xa0", content):
            return f"Line {line_number} has a tab or a no-break space. Use plain spaces."
    return "Check the indentation, brackets and quotes. A value with `:` or `\\` in it needs single quotes."


def _walk_nodes(path: Path, node: yaml.Node, depth: int = 0) -> Iterator[yaml.Node]:
    """Yield every node, once per alias that references it."""
    if depth > MAX_DEPTH:
        raise _create_depth_error(path, node)
    yield node
    if isinstance(node, yaml.CollectionNode):
        for item in node.value:
            for child in item if isinstance(item, tuple) else (item,):
                yield from _walk_nodes(path, child, depth + 1)


def _iterate_entries(
    node: yaml.Node, parent_keys: KeyPath = ()
) -> Iterator[tuple[KeyPath, yaml.Node, yaml.Node]]:
    """Yield the key path, the first node and the value node of every entry under `node`, recursively."""
    if not isinstance(node, yaml.CollectionNode):
        return
    for index, item in enumerate(node.value):
        start_node, value = item if isinstance(item, tuple) else (item, item)
        keys = (*parent_keys, start_node.value if isinstance(item, tuple) else str(index))
        yield keys, start_node, value
        yield from _iterate_entries(value, keys)


def _normalize_node(path: Path, node: yaml.Node) -> None:
    """Retag YAML 1.1 dates, octals (`007`) and base-60 numbers (`12:30`) as strings, and reject ambiguity."""
    tag = node.tag.removeprefix(_TAG_PREFIX)
    if isinstance(node, yaml.ScalarNode) and (
        tag in ("timestamp", "value")
        or (tag == "int" and not _DECIMAL_PATTERN.fullmatch(node.value))
        or (tag == "float" and ":" in node.value)
    ):
        node.tag = _TAG_PREFIX + "str"
    if isinstance(node, yaml.ScalarNode) and "\N{REPLACEMENT CHARACTER}" in node.value:
        raise _create_error(path, node, "this is not UTF-8 text. Save the file as UTF-8.")
    if node.tag not in _KNOWN_TAGS:
        raise _create_error(
            path, node, "a value starts with `!`, which makes it a YAML tag. Quote or remove it."
        )
    if isinstance(node, yaml.MappingNode):
        first_lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _create_error(path, key, "a list or mapping is used as a key. Use a plain name.")
            if key.value in first_lines:
                raise _create_error(
                    path, key, f"this key is also on line {first_lines[key.value]}. Keep only one."
                )
            first_lines[key.value] = key.start_mark.line + 1


def _mark_keys_as_strings(mapping: yaml.MappingNode) -> None:
    for key, _ in mapping.value:
        if key.tag != _TAG_PREFIX + "merge":
            key.tag = _TAG_PREFIX + "str"


def _mark_as_string(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode):
        node.tag = _TAG_PREFIX + "str"
    else:
        for item in node.value:
            _mark_as_string(item[1] if isinstance(item, tuple) else item)


def _create_depth_error(path: Path, element: yaml.Node | yaml.Event) -> SlimError:
    return _create_error(path, element, f"nested over {MAX_DEPTH} levels deep. Flatten it.")


def _create_error(path: Path, element: yaml.Node | yaml.Event, message: str) -> SlimError:
    return SlimError(f"{path}:{element.start_mark.line + 1 if element.start_mark else 1}: {message}")
