"""Conversations from text, CSV, TSV, JSON, JSON Lines and Parquet files."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from deburr.data.conversation import Conversation
from deburr.data.documents import read_json
from deburr.data.rows import CONVERSATIONS, Reader, columns_to_read, unclear_column
from deburr.data.tables import Line, head_of, read_table
from deburr.errors import InputError
from deburr.files import read_lines, read_pieces, require_file

MAX_FILE_BYTES = 1_000_000_000
_UNREADABLE = ".xlsx .xls .ods .docx .pdf .rtf .yaml .yml .toml .xml .html .zip .gz"


def read_conversations(path: Path, column: str | None = None) -> Iterator[Conversation]:
    return read_file(path, column, CONVERSATIONS)


def read_file[Item](path: Path, column: str | None, reader: Reader[Item]) -> Iterator[Item]:
    suffix = path.suffix.lower()
    if suffix in _UNREADABLE.split():
        raise InputError(f"{path}: save it as text, CSV, TSV, JSON, JSON Lines or Parquet")
    if suffix in (".parquet", ".pq"):
        return _parquet(path, column, reader)
    require_file(path, MAX_FILE_BYTES)
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and _starts_as_json(path)):
        return reader.items(path, read_json(path, column), column, None)
    head = head_of(path)
    if suffix in (".csv", ".tsv") or column is not None or _starts_as_table(head):
        names, rows = read_table(path, head, column)
        return reader.items(path, rows, column, names)
    return reader.items(path, ((f"{path}, line {n}", line) for n, line in enumerate(read_lines(path), 1)), None, None)


def _starts_as_json(path: Path) -> bool:
    with closing(read_pieces(path, 200)) as pieces:
        return "".join(next(pieces, "").split()).startswith(('{"', '["', "[{"))


def _starts_as_table(head: list[Line]) -> bool:
    headed = any(line.is_names and line.names(None) and (line is head[0] or line.is_header) for line in head)
    return headed or (len(head) > 1 and all(line.filled("\t") > 1 for line in head))


def _parquet[Item](path: Path, column: str | None, reader: Reader[Item]) -> Iterator[Item]:
    import pyarrow
    from pyarrow import parquet

    require_file(path, 100 * MAX_FILE_BYTES)
    try:
        file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        names = file.schema_arrow.names
        wanted = columns_to_read(names, column, reader.also)
        if not wanted:
            raise unclear_column(path, names, column)
        rows = (row for batch in file.iter_batches(1024, columns=wanted) for row in batch.to_pylist())
        yield from reader.items(path, ((f"{path}, row {n}", row) for n, row in enumerate(rows, 1)), column, names)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None
