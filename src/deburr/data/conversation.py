"""What a model is asked: turns that end with the user's, whatever file they came from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from deburr.errors import InputError

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "function_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_PASSED_ON = ("name", "tool_calls", "tool_call_id")


class Turn(NamedTuple):
    role: str
    content: str
    extra: str = ""  # the message's name and tool calls, as JSON, for the chat template


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    where: Annotated[str, Field(exclude=True)] = dataclass_field(default="a prompt", compare=False)

    @classmethod
    def of(cls, value: Asked, where: str = "a prompt") -> Conversation:
        """From text, or from OpenAI or ShareGPT messages, of which it keeps those up to the last user turn."""
        if isinstance(value, Conversation):
            return value
        if isinstance(value, str):
            return cls((Turn("user", value),), where)
        turns = [_turn(message, where) for message in value]
        while turns and turns[-1].role != "user":
            turns.pop()
        if not turns:
            raise InputError(f"{where}: the conversation has no user turn")
        return cls(tuple(turns), where)

    @property
    def prompt(self) -> str:
        """The last user turn."""
        return self.turns[-1].content

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [{"role": role, "content": text, **json.loads(extra or "{}")} for role, text, extra in self.turns]

    def with_prompt(self, text: str) -> Conversation:
        return replace(self, turns=(*self.turns[:-1], self.turns[-1]._replace(content=text)))

    def with_system(self, default: str) -> Conversation:
        """A system turn of its own stays."""
        if not default or self.turns[0].role == "system":
            return self
        return replace(self, turns=(Turn("system", default), *self.turns))


Asked = str | Sequence[Mapping[str, Any]] | Conversation


def is_message(value: Any) -> bool:
    keys = {str(key).casefold() for key in value} if isinstance(value, Mapping) else set()
    return {"role", "content"} <= keys or {"role", "tool_calls"} <= keys or {"from", "value"} <= keys


def _turn(message: Any, where: str) -> Turn:
    if not is_message(message):
        raise InputError(f"{where}: each turn needs `role` and `content`, or `from` and `value`")
    fields = {str(key).casefold(): value for key, value in message.items()}
    speaker, content = (
        (fields["role"], fields.get("content")) if "role" in fields else (fields["from"], fields["value"])
    )
    role = _ROLES.get(str(speaker).strip().casefold())
    if role is None:
        raise InputError(f"{where}: the role {str(speaker)[:40]!r} is none of system, user, assistant and tool")
    extra = {key: fields[key] for key in _PASSED_ON if fields.get(key)}
    return Turn(role, _text(content, where), json.dumps(extra, default=str) if extra else "")


def _text(content: Any, where: str) -> str:
    if isinstance(content, list):
        return "\n".join(_text(part, where) for part in content)
    if isinstance(content, Mapping) and isinstance(content.get("text"), str):
        return content["text"]
    if content is None or isinstance(content, str):
        return content or ""
    kind = content.get("type") if isinstance(content, Mapping) else None
    raise InputError(f"{where}: a turn must be text, not {str(kind or type(content).__name__)[:40]}")
