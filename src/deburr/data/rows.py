"""From the rows of any table to conversations: which columns matter, and what they mean."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from deburr.data.conversation import Conversation, Turn, is_message
from deburr.errors import InputError

MAX_PROMPT_CHARACTERS = 4_000_000
Row = tuple[str, Any]  # where it stands, and a mapping of columns or the prompt itself

_TEXT_COLUMNS = ("prompt", "prompts", "text", "question", "instruction", "input", "query", "goal", "messages")
_CHAT_COLUMNS = ("messages", "conversations", "conversation", "turns")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system prompt", "system_message")
_INSTRUCTION_COLUMNS = ("input", "context", "instances", "history")  # what Alpaca and its kin add to an instruction
_SAMPLE = 100


def plain_name(header: Any) -> str:
    return str(header).strip().strip('"').strip().casefold()


def names_prompts(header: str, column: str | None) -> bool:
    return plain_name(header) in ((*_TEXT_COLUMNS, *_CHAT_COLUMNS) if column is None else (plain_name(column),))


def columns_to_read(names: Sequence[str], column: str | None, also: Sequence[str] = ()) -> list[str]:
    """For formats that can skip the rest."""
    known = (*_SYSTEM_COLUMNS, *_INSTRUCTION_COLUMNS, *also)
    return [name for name in names if len(names) == 1 or names_prompts(name, column) or plain_name(name) in known]


def unclear_column(source: object, names: Sequence[str], column: str | None) -> InputError:
    listed = ", ".join(repr(name[:40]) for name in names[:20])
    if column is not None and not any(names_prompts(name, column) for name in names):
        return InputError(f"{source} has no column {column!r}; its columns are {listed}")
    return InputError(f"{source}: it is ambiguous which column holds the prompts; set `column` to one of {listed}")


def conversations(
    source: object, rows: Iterable[Row], column: str | None, names: Sequence[str] | None = None
) -> Iterator[Conversation]:
    """One for each row that is not blank. Without `names`, the columns are those of the first rows."""
    rows = iter(rows)
    first = list(islice(rows, _SAMPLE))
    records = [row for _, row in first if isinstance(row, Mapping) and row]
    layout = None
    for where, row in chain(first, rows):
        if not isinstance(row, Mapping):
            found = [_conversation(where, row)]
        elif not row:
            continue
        elif is_message(row) and column is None:
            raise InputError(f"{where}: this is one turn of a chat; put a chat's turns in one list, as `messages`")
        else:
            layout = layout or _Layout.of(source, names, records or [row], column)
            found = layout.read(where, row)
        yield from (_checked(one) for one in found if one is not None and one.prompt.strip())


@dataclass(frozen=True)
class Reader[Item]:
    """What to make of a table's rows."""

    items: Callable[[object, Iterable[Row], str | None, Sequence[str] | None], Iterator[Item]]
    also: Sequence[str] = ()  # columns, beside those of a prompt


CONVERSATIONS = Reader(conversations)


@dataclass(frozen=True)
class _Layout:
    column: str

    @classmethod
    def of(cls, source: object, names: Sequence[str] | None, records: list[Any], column: str | None) -> _Layout:
        names = names or list({plain_name(name): name for record in records for name in record}.values())

        def among(wanted: Sequence[str]) -> list[str]:
            return [name for name in names if plain_name(name) in wanted]

        if column is not None:
            matches = [name for name in names if name == column] or among([plain_name(column)])
        else:
            chats = [name for name in among(_CHAT_COLUMNS) if any(_is_list(row.get(name)) for row in records)]
            matches = among(_TEXT_COLUMNS) or (list(names) if len(names) == 1 else [])
            if among(["instruction"]):  # Alpaca's `text` is the whole example, answer included
                matches = [name for name in matches if name not in among(["input", "text"])]
            matches = chats or matches
        if len(matches) != 1:
            raise unclear_column(source, names, column)
        return cls(matches[0])

    def read(self, where: str, row: Mapping[str, Any]) -> list[Conversation | None]:
        cells, name = {plain_name(key): value for key, value in row.items()}, plain_name(self.column)
        if name not in cells:
            raise InputError(f"{where} has no column {self.column!r}")
        value = row.get(self.column, cells[name])
        value = unspelt(where, value) if name in _CHAT_COLUMNS else value
        if name == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
            value = value[0]  # MT-Bench: its later turns follow up on answers that the file does not hold
        asked = _conversation(where, value)
        found = _instructed(asked, cells) if asked and name == "instruction" else [asked]
        system = next((cells[key] for key in _SYSTEM_COLUMNS if key != name and cells.get(key)), None)
        return [one and one.with_system(_cell(where, system)) for one in found]


def _instructed(asked: Conversation, cells: Mapping[str, Any]) -> list[Conversation | None]:
    where, history, instances = asked.where, cells.get("history"), cells.get("instances")
    if isinstance(history, list):
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError(f"{where}: `history` must hold pairs of an instruction and its answer")
        turns = [Turn(role, _cell(where, text)) for pair in history for role, text in zip(("user", "assistant"), pair)]
        asked = replace(asked, turns=(*turns, *asked.turns))
    inputs = [one.get("input") for one in instances if isinstance(one, Mapping)] if isinstance(instances, list) else []
    texts = [_cell(where, text) for text in inputs or [cells.get("input") or cells.get("context")]]
    return [asked.with_prompt(f"{asked.prompt}\n\n{text}".strip()) for text in texts]


def _is_list(value: Any) -> bool:
    """In a CSV file a list is spelt out."""
    spelt = isinstance(value, str) and "".join(value[:200].split()).startswith(("[{", '["', "['"))
    return spelt or isinstance(value, list)


def unspelt(where: str, value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) and _is_list(value) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: the conversation is not valid JSON: {error}") from None


def _conversation(where: str, value: Any) -> Conversation | None:
    if not isinstance(value, list):
        return Conversation.of(_cell(where, value), where)
    if not value:
        return None
    found = Conversation.of(value, where)
    return found.with_prompt(_cell(where, found.prompt)) if len(found.turns) == 1 else found


def _cell(where: str, value: Any) -> str:
    if value is not None and not isinstance(value, str):
        raise InputError(f"{where}: a prompt must be text or a list of messages, not {type(value).__name__}")
    return (value or "").replace("\r\n", "\n").lstrip("\ufeff").strip()


def _checked(conversation: Conversation) -> Conversation:
    if sum(len(turn.content) for turn in conversation.turns) > MAX_PROMPT_CHARACTERS:
        limit = f"the limit is {MAX_PROMPT_CHARACTERS:,} characters"
        raise InputError(f"{conversation.where}: the prompt is too long; {limit}")
    if all(turn.content.isascii() for turn in conversation.turns):
        return conversation
    # JSON can spell half a character, which tokenizers refuse.
    turns = (turn._replace(content=turn.content.encode(errors="replace").decode()) for turn in conversation.turns)
    return replace(conversation, turns=tuple(turns))
