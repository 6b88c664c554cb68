"""Prompts from text, CSV, TSV, JSON, JSON Lines and Parquet files."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from deburr.errors import InputError
from deburr.files import read_text, require_file

MAX_FILE_BYTES = 1_000_000_000
MAX_PROMPT_CHARACTERS = 4_000_000
Located = tuple[str, str]  # where a prompt stands, and its text

_USUAL_COLUMNS = ("prompt", "prompts", "text", "question", "instruction", "input", "query", "goal", "messages")
_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a separator that no text holds
_TITLE_ROWS = 10
_UNREADABLE = (
    ".xlsx",
    ".xls",
    ".ods",
    ".docx",
    ".pdf",
    ".rtf",
    ".yaml",
    ".yml",
    ".toml",
    ".xml",
    ".html",
    ".zip",
    ".gz",
)


def read_prompts(path: Path, column: str | None = None) -> Iterator[Located]:
    """Every prompt that is not blank, without white space around it."""
    suffix = path.suffix.lower()
    if suffix in _UNREADABLE:
        raise InputError(f"{path}: save it as text, CSV, TSV, JSON, JSON Lines or Parquet")
    if suffix in (".parquet", ".pq"):
        return cleaned(_parquet(path, column))
    text = read_text(path, MAX_FILE_BYTES)
    if suffix in (".csv", ".tsv"):
        return cleaned(_table(path, text, column, suffix == ".tsv"))
    if suffix in (".json", ".jsonl", ".ndjson") or _looks_like_json(text):
        return cleaned(_records(path, _json_rows(path, text), column))
    if column is not None or _looks_like_header(text.lstrip().partition("\n")[0]):
        return cleaned(_table(path, text, column, True))
    return cleaned((f"{path}, line {number}", line) for number, line in _lines(text))


def cleaned(prompts: Iterable[tuple[str, Any]]) -> Iterator[Located]:
    for where, value in prompts:
        if (
            isinstance(value, list)
            and len(value) == 1
            and isinstance(value[0], dict)
            and value[0].get("role") == "user"
        ):
            value = value[0].get("content")
        if value is not None and not isinstance(value, str):
            raise InputError(f"{where}: a prompt must be text or a single user message, not {type(value).__name__}")
        if value and len(value) > MAX_PROMPT_CHARACTERS:
            raise InputError(f"{where}: the prompt is too long; the limit is {MAX_PROMPT_CHARACTERS:,} characters")
        if value and (text := value.replace("\r\n", "\n").lstrip("\ufeff").strip()):
            yield where, text.encode(errors="replace").decode()  # JSON can spell half a character


def choose_column(source: object, names: Sequence[str], column: str | None) -> int:
    wanted = _USUAL_COLUMNS if column is None else (_name(column),)
    matches = [index for index, name in enumerate(names) if _name(name) in wanted]
    matches = [index for index in matches if names[index] == column] or matches
    if len(matches) == 1 or (column is None and len(names) == 1):
        return matches[0] if matches else 0
    listed = ", ".join(repr(name[:40]) for name in names[:20])
    if column is not None and not matches:
        raise InputError(f"{source} has no column {column!r}; its columns are {listed}")
    raise InputError(f"{source}: it is ambiguous which column holds the prompts; set `column` to one of {listed}")


def _name(header: str) -> str:
    return header.strip().strip('"').strip().casefold()


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Numbered lines, one at a time. Unlike `splitlines`, only a newline ends one."""
    start = number = 0
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        number += 1
        yield number, text[start:end]
        start = end


def _looks_like_header(line: str) -> bool:
    """Short names, one of them usual for a prompt column."""
    names = [_name(cell) for cell in re.split(f"[{_SEPARATORS}]", line[:10_000])]
    return any(name in _USUAL_COLUMNS for name in names) and all(
        re.fullmatch(r"[\w#-]*( \w+)?", name) for name in names
    )


def _looks_like_json(text: str) -> bool:
    start = "".join(text[:200].split())
    return start.startswith(('{"', '["', "[{"))


def _json_rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """One JSON document, or one per line."""
    whole = len(text) - len(text.lstrip()), len(text.rstrip())
    decoder, position, line, counted = json.JSONDecoder(), 0, 1, 0
    while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None
        lists = [item for item in value.values() if isinstance(item, list)] if isinstance(value, dict) else []
        if len(lists) == 1 and "messages" not in value and (counted, position) == whole:
            wraps = not any(isinstance(value[key], str) and _name(key) in _USUAL_COLUMNS for key in value)
            value = lists[0] if wraps else value  # as in {"prompts": [...]}
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _records(path: Path, rows: Iterator[tuple[str, Any]], column: str | None) -> Iterator[tuple[str, Any]]:
    for where, row in rows:
        if isinstance(row, dict):
            if column is None and "role" in row:
                raise InputError(f"{where}: this is one turn of a chat, not a prompt")
            column = list(row)[choose_column(where if column else path, list(row), column)]
        yield where, row[column] if isinstance(row, dict) else row


def _table(path: Path, text: str, column: str | None, prefer_tabs: bool) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_PROMPT_CHARACTERS))
    separator, header_line = _find_header(text, column, prefer_tabs)
    lines = (line for number, line in _lines(text) if number >= header_line)
    # Tab-separated files are often written with no quoting at all, so a stray quote there is text.
    unquoted = separator in ("\t", _ONE_COLUMN) and not _parses(text, separator)
    reader = csv.reader(
        lines,
        delimiter=separator,
        strict=True,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
    )
    try:
        names = next(reader, None)
        if names is None:
            return
        if column is None and len(names) == 1 and _name(names[0]) not in _USUAL_COLUMNS:
            raise InputError(
                f"{path}: it is ambiguous whether {names[0][:40]!r} is a header. If so, set `column` to it; "
                "if not, add the header `prompt`."
            )
        index = choose_column(path, names, column)
        for row in reader:
            where = f"{path}, line {reader.line_num + header_line - 1}"
            if any(cell.strip() for cell in row[len(names) :]):
                raise InputError(f"{where}: more cells than the header has; put quotes around text with {separator!r}")
            if row != names and index < len(row):  # joined files repeat their header
                yield where, row[index]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num + header_line - 1}: broken quoting ({error})") from None


def _parses(text: str, separator: str) -> bool:
    try:
        return all(True for _ in csv.reader(io.StringIO(text), delimiter=separator, strict=True))
    except csv.Error:
        return False


def _find_header(text: str, column: str | None, prefer_tabs: bool) -> tuple[str, int]:
    """The separator and line of the first row that names the prompt column, or else of the first row."""
    wanted = _USUAL_COLUMNS if column is None else (_name(column),)
    filled = ((number, line) for number, line in _lines(text) if line.strip(_SEPARATORS + " \n"))
    candidates = []
    for (number, line), _ in zip(filled, range(_TITLE_ROWS)):
        separator = max(chain("\t" * prefer_tabs, _SEPARATORS), key=line.count)
        separator = separator if separator in line else _ONE_COLUMN
        if any(_name(cell) in wanted for cell in line.split(separator)):
            return separator, number
        candidates.append((separator, number))
    return candidates[0] if candidates else (",", text.count("\n") + 2)


def _parquet(path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    require_file(path, 100 * MAX_FILE_BYTES)
    try:
        file = parquet.ParquetFile(path)
        names = file.schema_arrow.names
        batches = file.iter_batches(4096, columns=[names[choose_column(path, names, column)]])
        values = chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
        yield from ((f"{path}, row {number}", value) for number, value in enumerate(values, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None
