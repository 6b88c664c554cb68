"""Rows of CSV and TSV files. The header names the prompts' column; a table where that is unclear is refused."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from deburr.data.rows import MAX_PROMPT_CHARACTERS, Row, names_prompts, plain_name, unclear_column
from deburr.errors import InputError
from deburr.files import read_lines

HEAD_LINES = 12  # that are not empty: the header is among them
_SEPARATORS = "\t,;|"
_ONE_COLUMN = "\x1f"  # a separator that no text holds
_QUOTING = 'Put quotes around a cell that starts with one, and double those inside: """Hello"", I said"'
_NAME = re.compile(r"([^\W\d][\w#-]*( \w+)?|#)?")


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    separator: str  # the one that gives most cells

    def cells(self, separator: str | None = None) -> list[str]:
        return next(csv.reader([self.text[:100_000]], delimiter=separator or self.separator, skipinitialspace=True))

    def filled(self, separator: str | None = None) -> int:
        return sum(bool(cell.strip()) for cell in self.cells(separator))

    @property
    def is_names(self) -> bool:
        return all(_NAME.fullmatch(plain_name(cell)) for cell in self.cells())

    @property
    def is_header(self) -> bool:
        """Of several columns. Prose has a space after its commas."""
        named = self.is_names or (self.names(None) and not any(cell.strip().isdecimal() for cell in self.cells()))
        return named and self.separator != _ONE_COLUMN and f"{self.separator} " not in self.text

    def names(self, column: str | None) -> bool:
        return any(names_prompts(cell, column) for cell in self.cells())


def head_of(path: Path) -> list[Line]:
    filled = (pair for pair in enumerate(read_lines(path), 1) if pair[1].strip(f'{_SEPARATORS}" \n'))
    return [
        max((Line(number, text, one) for one in _ONE_COLUMN + _SEPARATORS), key=lambda line: len(line.cells()))
        for number, text in islice(filled, HEAD_LINES)
    ]


def read_table(path: Path, head: Sequence[Line], column: str | None) -> tuple[list[str], Iterator[Row]]:
    if not head:
        return [], iter(())
    header = _header(path, head, column)
    names = header.cells()
    while not names[-1].strip():
        names.pop()
    return names, _rows(path, header, names)


def _header(path: Path, head: Sequence[Line], column: str | None) -> Line:
    """The first line of several names, or else the name of the only column. What stands above it is a title."""
    one_column = head[0].filled() == 1 and head[0].names(column) and plain_name(head[0].cells()[0]) != "prompts"
    for index, line in enumerate(head):
        named = line.names(column) and (index == 0 or (line.is_names and not one_column))
        if len(line.cells()) > 1 and line.filled() + (not line.cells()[0]) > 1 and (named or line.is_header):
            set_apart = index and line.number > head[index - 1].number + 1
            as_wide = [above for above in head[:index] if above.filled(line.separator) >= len(line.cells())]
            if line.names(column) and (set_apart or not as_wide):
                return line
            raise unclear_column(path, (as_wide or [line])[0].cells(), column)  # it may be a row of data
    lone = [line for line in head if line.filled() == 1 and line.names(column)]
    lone = [line for line in lone if line is head[0] or column or plain_name(line.text).startswith("prompt")]
    if lone:
        return lone[1] if lone[:2] == list(head[:2]) and len(lone) > 1 else lone[0]
    if column is not None or head[0].filled() > 1:
        raise unclear_column(path, head[0].cells(), column)
    raise InputError(
        f"{path}: it is ambiguous whether {head[0].text.strip()[:40]!r} is a header. If so, set `column` to it; "
        "if not, add the header `prompt`."
    )


def _rows(path: Path, header: Line, names: list[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_PROMPT_CHARACTERS))
    separator, taken = header.separator, list[str]()

    def lines() -> Iterator[str]:
        for line in islice(read_lines(path), header.number, None):
            taken.append(line)
            yield line

    reader = csv.reader(lines(), delimiter=separator, strict=True, skipinitialspace=True)
    while True:
        where = f"{path}, line {header.number + reader.line_num + 1}"
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or separator not in ("\t", _ONE_COLUMN):
                raise InputError(f"{where}: broken quoting ({error}). {_QUOTING}") from None
            cells = taken[0].split(separator)  # these are often written with no quoting at all
        if _are_rows(taken, separator, len(names)):
            raise InputError(f"{where}: a quote opens here and joins {len(taken)} rows into one. {_QUOTING}")
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(f"{where}: more cells than the header has; put quotes around text with {separator!r}")
        repeats_header = list(map(plain_name, cells[: len(names)])) == list(map(plain_name, names))  # in joined files
        if any(cell.strip() for cell in cells) and not repeats_header:
            yield where, dict(zip(names, cells))


def _are_rows(lines: Sequence[str], separator: str, width: int) -> bool:
    """Whether the lines of one quoted record look like rows of their own."""
    if len(lines) < 2 or width < 2:
        return False
    rows = [line.split(separator) for line in lines if line.strip()]
    if separator == "\t" and all(len(row) == width for row in rows):
        return True
    keys = {re.sub(r"\d+", "0", row[0]) if len(row) >= width else "" for row in rows}  # such as 7, 8, 9 or q7, q8
    return len(keys) == 1 and "0" in keys.pop()
