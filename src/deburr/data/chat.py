"""Conversations through the model's chat template."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from deburr.data.conversation import Asked, Conversation
from deburr.errors import InputError

NO_TEMPLATE = "The model has no chat template, so it continues each prompt as plain text."
_PROBE = "deburr-probe"
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PLAIN_WORD = re.compile(r"(?<!\S)[A-Za-z0-9]+(?!\S)")  # no template trims, escapes or acts on these


def require_room(where: str, length: int, reply_tokens: int, context: int | None) -> None:
    if context is not None and length + reply_tokens > context:
        reply = f" and its reply may take {reply_tokens} more" if reply_tokens else ""
        raise InputError(f"{where} is too long: it has {length} tokens{reply}, but the model holds {context}")


@dataclass(frozen=True)
class Style:
    """How a study uses the template. The default is how `transformers` does."""

    today: date | None = None
    skips_thinking: bool = False  # if the template has a switch for that
    thinking_tags: tuple[str, str] | None = None  # what opens the thinking, or "" if every reply does, and what ends it


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    style: Style = Style()

    def encode(self, prompt: Asked, system_prompt: str = "", reply_prefix: str = "") -> list[int]:
        """`system_prompt` is for a prompt that has none of its own."""
        return self._tokenize(self._render(Conversation.of(prompt).with_system(system_prompt)) + reply_prefix)

    def unfinished(self, conversation: Conversation) -> list[int]:
        """Up to the last word of the last turn, so that the model goes on as the user."""
        text = self._render(conversation.with_prompt(conversation.prompt + _PROBE))
        return self._tokenize(text.rpartition(_PROBE)[0] or text)

    @cached_property
    def turn_ends(self) -> frozenset[int]:
        """The special token with which the template closes an assistant's turn, if it does."""
        after = self._try(("user", "a"), ("assistant", _PROBE), reply=False).partition(_PROBE)[2].lstrip()
        added = self.tokenizer.added_tokens_decoder
        return frozenset(number for number, token in added.items() if token.special and after.startswith(token.content))

    @cached_property
    def next_turn(self) -> str:
        """What stands between a reply and the user's next words."""
        parts = self._try(("user", "a"), ("assistant", _PROBE), ("user", _PROBE)).split(_PROBE)
        return parts[1].strip() if len(parts) == 3 else ""

    def _render(self, conversation: Conversation) -> str:
        """The text that the model continues."""
        if not self.tokenizer.chat_template:
            return "\n\n".join(turn.content for turn in conversation.turns if turn.content)
        first, *rest = conversation.turns
        if first.role == "system" and not self._has_system_role:
            joined = "\n\n".join(filter(None, (first.content, rest[0].content)))
            conversation = replace(conversation, turns=(rest[0]._replace(content=joined), *rest[1:]))
        try:
            text = self._apply_template(conversation.messages, self._takes_parts)
        except (TemplateError, TypeError) as error:
            raise InputError(f"{conversation.where}: the model's chat template failed: {error}") from error
        word = max(_PLAIN_WORD.findall(conversation.prompt), key=len, default="")
        if not self._keeps_prompts or word.lower() not in text.lower():
            raise InputError(f"{conversation.where}: the model's chat template leaves the prompt out")
        return text

    def _tokenize(self, text: str) -> list[int]:
        """Token ids with exactly one BOS, if the template or the tokenizer asks for any."""
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        bos = self.tokenizer.bos_token_id
        while tokens[:2] == [bos, bos]:
            del tokens[0]
        return [bos, *tokens] if self._adds_bos and tokens[:1] != [bos] else tokens

    def _apply_template(self, messages: Sequence[dict[str, Any]], in_parts: bool, reply: bool = True) -> str:
        if in_parts:
            messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        options: dict[str, Any] = {"enable_thinking": False, "thinking": False} if self.style.skips_thinking else {}
        options["chat_template"] = self._template
        return self.tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=reply, **options
        )

    def _try(self, *turns: tuple[str, str], reply: bool = True, in_parts: bool | None = None) -> str:
        """The rendering, or nothing if the template does not take these turns."""
        messages = [{"role": role, "content": content} for role, content in turns]
        if not self.tokenizer.chat_template:
            return ""
        try:
            return self._apply_template(messages, self._takes_parts if in_parts is None else in_parts, reply)
        except TemplateError, TypeError:
            return ""

    @cached_property
    def _template(self) -> str:
        template, today = self.tokenizer.get_chat_template(), self.style.today
        return _DATE.sub(lambda call: json.dumps(today.strftime(call[2])), template) if today else template

    @cached_property
    def _takes_parts(self) -> bool:
        """Templates that are made for images may drop a turn that is plain text."""
        plain, parts = (_PROBE in self._try(("user", _PROBE), in_parts=form) for form in (False, True))
        return parts and not plain

    @cached_property
    def _keeps_prompts(self) -> bool:
        rendered = self._try(("user", _PROBE))
        return not rendered or _PROBE in rendered.lower()

    @cached_property
    def _adds_bos(self) -> bool:
        return self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]

    @cached_property
    def _has_system_role(self) -> bool:
        """Some templates refuse a system turn, and some drop it without a word."""
        return _PROBE in self._try(("system", _PROBE), ("user", "a"))
