"""Dotted paths into nested records, such as `viewer.id`, `candidates.id` and `tags.0`."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

Record = dict[str, Any]

_MOST_PATHS_SHOWN = 40
_LONGEST_KEY_SHOWN = 60
_DEEPEST_PATH_SHOWN = 6


def compile_path(path: str) -> Callable[[Record], Any]:
    """A function that gives the value at `path`, or None. A key may itself hold dots, as columns do."""
    keys = path.split(".")

    def read(record: Record) -> Any:
        value: Any = record
        try:
            for key in keys:
                value = value[key]
        except (KeyError, TypeError):
            return _search(record, keys)
        return value

    return read


def _search(value: Any, keys: list[str]) -> Any:
    if not keys:
        return value
    if isinstance(value, dict):
        for length in range(1, len(keys) + 1):
            if (key := ".".join(keys[:length])) in value:
                return _search(value[key], keys[length:])
    elif isinstance(value, list):
        if keys[0].isdecimal():
            return _search(value[int(keys[0])], keys[1:]) if int(keys[0]) < len(value) else None
        # Gaps stay, so that parallel lists such as ids and scores cannot slip against each other.
        return [_search(element, keys) for element in value]
    return None


def describe_paths(record: Record) -> str:
    """The paths that a record has, for an error message. Never the values, which may be personal."""
    paths = list(islice(_leaf_paths(record, ()), _MOST_PATHS_SHOWN + 1))
    if len(paths) > _MOST_PATHS_SHOWN:
        paths[-1] = "..."
    return f"the record has: {', '.join(filter(None, paths)) or 'no fields'}"


def _leaf_paths(value: Any, keys: tuple[str, ...]) -> Iterator[str]:
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict) and value and len(keys) < _DEEPEST_PATH_SHOWN:
        for key, inner in value.items():
            yield from _leaf_paths(inner, (*keys, str(key)[:_LONGEST_KEY_SHOWN]))
    else:
        yield ".".join(keys) + (" (null)" if value is None else "")
