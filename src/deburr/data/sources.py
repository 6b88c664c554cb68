"""From one prompt source of the config to its conversations."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from deburr.config import PromptSource
from deburr.data.conversation import Conversation
from deburr.data.files import read_conversations, read_file
from deburr.data.pairs import PAIRS, Pair
from deburr.data.rows import CONVERSATIONS, Reader, columns_to_read
from deburr.errors import InputError

MAX_PROMPTS = 100_000


def read_source(source: PromptSource) -> list[Conversation]:
    """With the source's prefix and suffix, and no system turn but a row's own."""
    rows = _read(source, source.column, CONVERSATIONS)
    if not (source.prefix or source.suffix) and all(row.prompt.isdecimal() for row in rows):
        place = source.path or source.dataset
        raise InputError(f"{place}: every prompt is a bare number, such as {rows[0].prompt[:20]}. Check `column`.")
    return [_framed(row, source) for row in rows]


def read_pairs(source: PromptSource) -> list[Pair]:
    if source.column is not None:
        raise InputError("pairs take no `column`: theirs are `prompt`, `chosen` and `rejected`")
    return [replace(pair, asked=_framed(pair.asked, source)) for pair in _read(source, "chosen", PAIRS)]


def _framed(row: Conversation, source: PromptSource) -> Conversation:
    return row.with_prompt(source.prefix + row.prompt + source.suffix)


def _read[Item](source: PromptSource, column: str | None, reader: Reader[Item]) -> list[Item]:
    start, stop = (int(end) if end.strip() else None for end in (source.slice or ":").split(":"))
    found = read_file(source.path, column, reader) if source.path else _hub_dataset(source, column, reader)
    if (start or 0) >= 0 and (stop or 0) >= 0:  # counted from the front, so the rest need not be read
        found, start, stop = islice(found, start, stop), None, None
    rows, place = list(islice(found, MAX_PROMPTS + 1)), source.path or source.dataset
    if len(rows) > MAX_PROMPTS:
        raise InputError(f"{place} has over {MAX_PROMPTS:,} prompts; take a part with `slice`")
    rows = rows[start:stop]
    if not rows:
        raise InputError(f"{place} has no prompts" + (" in that slice" if source.slice else ": it is empty"))
    return rows


def built_in(name: str) -> list[Conversation]:
    """Prompts that deburr brings itself."""
    return list(read_conversations(Path(__file__).with_name(name)))


def _hub_dataset[Item](source: PromptSource, column: str | None, reader: Reader[Item]) -> Iterator[Item]:
    try:
        from datasets import load_dataset
    except ImportError:
        raise InputError(
            f"dataset {source.dataset} needs the `datasets` package: install deburr with its `hub` extra"
        ) from None
    try:
        dataset = load_dataset(source.dataset, split=source.split or "train")
    except Exception as error:  # the library has no common base class for a wrong name, split or format
        raise InputError(f"cannot load dataset {source.dataset}: {str(error).strip().partition(chr(10))[0]}") from error
    names = dataset.column_names
    rows = enumerate(dataset.select_columns(columns_to_read(names, column, reader.also) or names[:1]), 1)
    return reader.items(source.dataset, ((f"{source.dataset}, row {n}", row) for n, row in rows), column, names)
