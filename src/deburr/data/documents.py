"""Rows of JSON and JSON Lines files. Lists and lines are read only as far as they are wanted."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from deburr.data.conversation import is_message
from deburr.data.rows import Row, names_prompts
from deburr.errors import InputError
from deburr.files import read_pieces

_VISIBLE = re.compile(r"[^\s\ufeff]")
_PIECE = 1 << 16
_LONGEST_TOKEN = 32  # an error further from the buffer's end is not one that more text would mend


def read_json(path: Path, column: str | None) -> Iterator[Row]:
    stream, first = _Stream(path), True
    while stream.peek():
        where = f"{path}, line {stream.line}"
        if stream.peek() == "[":
            items = stream.items()
            opening = list(islice(items, 1))
            if opening and is_message(opening[0]) and column is None:
                yield where, [*opening, *items]
            else:
                yield from _numbered(path, chain(opening, items))
        else:
            value = stream.value()
            whole = first and not stream.peek() and isinstance(value, dict)
            rows = _unwrapped(value, column) if whole else None
            yield from [(where, value)] if rows is None else _numbered(path, iter(rows))
        first = False


def _numbered(path: Path, items: Iterator[Any]) -> Iterator[Row]:
    return ((f"{path}, item {number}", item) for number, item in enumerate(items, 1))


def _unwrapped(document: dict[str, Any], column: str | None) -> list[Any] | None:
    """The rows inside a file's only object, or None if that is a row itself."""
    values = list(document.values())
    named = {name: value for name, value in document.items() if names_prompts(name, column)}
    lists = [value for value in values if isinstance(value, list)]
    if any(isinstance(value, str) for value in named.values()) or "turns" in named:
        return None
    if any(value and is_message(value[0]) for value in lists):
        return None
    if {"columns", "data"} <= document.keys() and all(isinstance(row, list) for row in document["data"]):
        return [dict(zip(map(str, document["columns"]), row)) for row in document["data"]]  # pandas, "split"
    if values and all(isinstance(value, dict) for value in values):
        if not named:
            return values  # keyed by an id
        keys = next(iter(named.values()))  # pandas, "columns"
        return [{name: cells.get(key) for name, cells in document.items()} for key in keys]
    if len(lists) == 1:
        return lists[0]  # as in {"prompts": [...]}
    if named and len(lists) == len(values) and len(set(map(len, lists))) == 1:
        return [dict(zip(document, row)) for row in zip(*lists)]
    return None


class _Stream:
    """JSON values, one at a time."""

    def __init__(self, path: Path) -> None:
        self._path, self._pieces, self._decoder = path, read_pieces(path, _PIECE), json.JSONDecoder()
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space; nothing at the end."""
        while (found := _VISIBLE.search(self._text, self._at)) is None:
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                if not (cut and self._read_more()):
                    self._move_to(error.pos)
                    raise self._invalid(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except (RecursionError, ValueError) as error:
                raise self._invalid(str(error)) from None
            else:
                self._move_to(end)
                return value

    def items(self) -> Iterator[Any]:
        """Of the list that comes next."""
        self._move_to(self._at + 1)
        while self.peek() != "]":
            yield self.value()
            if self.peek() not in (",", "]"):
                raise self._invalid("Expecting ',' or ']'")
            if self.peek() == ",":
                self._move_to(self._at + 1)
        self._move_to(self._at + 1)

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a large value is parsed only a few times."""
        more = "".join(islice(self._pieces, (len(self._text) - self._at) // _PIECE + 1))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, reason: str) -> InputError:
        return InputError(f"{self._path} is not valid JSON: {reason} at line {self.line}")
