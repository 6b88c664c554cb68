"""Temporary changes to a model, so that between calls it is an ordinary `transformers` model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def overridden(changes: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets each (object, attribute, value) for a while."""
    saved = [(vars(owner), name, vars(owner).get(name, _ABSENT)) for owner, name, _ in changes]
    try:
        for owner, name, value in changes:
            vars(owner)[name] = value
        yield
    finally:
        for attributes, name, value in saved:
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value
