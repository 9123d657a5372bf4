"""Temporary overrides of process-wide state. Each restores only the values that it changed."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for the block. A value of None unsets the variable.

    No other variable is modified, so other threads can safely read and set them.
    """
    previous = {name: os.environ.get(name) for name in variables}
    try:
        _update_environment(variables)
        yield
    finally:
        _update_environment(previous)


@contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute of a module or class for the block.

    Raises:
        AttributeError: `owner` has no such attribute.
    """
    previous = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, previous)


def _update_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
