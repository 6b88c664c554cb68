"""Markers from a file."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deburr.errors import InputError
from deburr.files import read_text

MAX_MARKERS = 100_000
_SHOWN = 40
_MAX_BYTES = 50_000_000
_HEADERS = {f"{name}{end}" for name in ("marker", "phrase", "pattern", "word", "ngram", "text") for end in ("", "s")}


def read_markers(path: Path) -> list[str]:
    if not path.exists():
        raise InputError(f'the file {path} does not exist. Markers themselves go in a list, such as ["sorry"]')
    text, suffix = read_text(path, _MAX_BYTES), path.suffix.lower()
    reader = _from_json if suffix == ".json" else _from_table if suffix in (".csv", ".tsv") else _from_lines
    markers = list(dict.fromkeys(filter(None, reader(path, text))))
    if len(markers) > MAX_MARKERS:
        raise InputError(f"{path} has over {MAX_MARKERS:,} markers")
    return markers


def abridged(markers: Sequence[str]) -> list[str]:
    return [*markers[:_SHOWN], *[f"and {len(markers) - _SHOWN:,} more"] * (len(markers) > _SHOWN)]


def as_line(marker: str) -> str:
    """As a text file spells it."""
    plain = marker == marker.strip() and marker.isprintable() and not marker.startswith('"')
    return marker if plain else json.dumps(marker, ensure_ascii=False)


def _from_lines(path: Path, text: str) -> list[str]:
    markers = []
    for number, line in enumerate((line.strip().lstrip("\ufeff") for line in text.split("\n")), 1):
        try:
            markers.append(json.loads(line) if len(line) > 1 and line[0] == line[-1] == '"' else line)
        except ValueError:
            raise InputError(f"{path}, line {number}: a marker in double quotes must be a JSON string") from None
        if "\t" in line or line.startswith(('{"', '["')):
            raise InputError(f"{path}, line {number}: this looks like a row; name a table .csv or .tsv, and JSON .json")
    return markers


def _from_json(path: Path, text: str) -> list[str]:
    try:
        items: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if isinstance(items, dict):  # one named list, or markers with their weights
        weighted = all(isinstance(value, int | float) for value in items.values())
        items = list(items) if weighted else next(iter(items.values())) if len(items) == 1 else None
    found: list[Any] = (
        [item[0] if isinstance(item, list) and item else item for item in items] if isinstance(items, list) else [0]
    )
    if not all(isinstance(marker, str) for marker in found):
        raise InputError(f"{path} must hold a list of markers, or of lists that each begin with one")
    return [marker for marker in found if marker.strip(" ")]


def _from_table(path: Path, text: str) -> list[str]:
    """The column under a header such as `marker`, however many title rows are above that."""
    for separator in "\t;,":
        rows = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True)
        header = next((line for line in text.split("\n")[:10] if _column(line.split(separator)) is not None), None)
        if header is None or (separator not in header and separator != ("\t" if path.suffix == ".tsv" else ",")):
            continue
        try:
            names = next(cells for cells in rows if _column(cells) is not None)
            column, body = _column(names) or 0, [cells for cells in rows if cells != names]
        except csv.Error, StopIteration:
            raise InputError(f"{path}, line {rows.line_num}: broken quoting") from None
        if wide := next((cells for cells in body if any(cells[len(names) :])), None):
            raise InputError(f"{path}: {wide[0]!r} has more cells than the header; put quotes around {separator!r}")
        markers = [cells[column].strip() for cells in body if "".join(cells[column : column + 1]).strip()]
        if markers and markers[-1] in ("Total", "TOTAL", "```"):
            raise InputError(f"{path}: its last row, {markers[-1]!r}, may not be a marker. Delete it, or move it up.")
        return markers
    raise InputError(f"{path} needs a header that calls one column `marker`")


def _column(cells: list[str]) -> int | None:
    return next((index for index, cell in enumerate(cells) if cell.strip(' "').casefold() in _HEADERS), None)
