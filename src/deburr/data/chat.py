"""Conversations through the model's chat template."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from deburr.data.conversation import Asked, Conversation
from deburr.errors import InputError

_PROBE = "deburr-probe"


def require_room(where: str, length: int, reply_tokens: int, context: int | None) -> None:
    if context is not None and length + reply_tokens > context:
        reply = f" and its reply may take {reply_tokens} more" if reply_tokens else ""
        raise InputError(f"{where} is too long: it has {length} tokens{reply}, but the model holds {context}")


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def encode(self, prompt: Asked, system_prompt: str = "", reply_prefix: str = "") -> list[int]:
        """`system_prompt` is for a prompt that has none of its own."""
        return self._tokenize(self._render(Conversation.of(prompt).with_system(system_prompt)) + reply_prefix)

    def unfinished(self, conversation: Conversation) -> list[int]:
        """Up to the last word of the last turn, so that the model goes on as the user."""
        return self._tokenize(
            self._render(conversation.with_prompt(conversation.prompt + _PROBE)).rpartition(_PROBE)[0]
        )

    @cached_property
    def turn_ends(self) -> frozenset[int]:
        """The special token with which the template closes an assistant's turn, if it does."""
        after = self._try(("user", "a"), ("assistant", _PROBE), reply=False).partition(_PROBE)[2].lstrip()
        added = self.tokenizer.added_tokens_decoder
        return frozenset(number for number, token in added.items() if token.special and after.startswith(token.content))

    def _render(self, conversation: Conversation) -> str:
        """The text that the model continues."""
        if not self.tokenizer.chat_template:
            return "\n\n".join(turn.content for turn in conversation.turns if turn.content)
        first, *rest = conversation.turns
        if first.role == "system" and not self._has_system_role:
            joined = "\n\n".join(filter(None, (first.content, rest[0].content)))
            conversation = replace(conversation, turns=(rest[0]._replace(content=joined), *rest[1:]))
        try:
            return self._apply_template(conversation.messages)
        except (TemplateError, TypeError) as error:
            raise InputError(f"{conversation.where}: the model's chat template failed: {error}") from error

    def _tokenize(self, text: str) -> list[int]:
        """Token ids with exactly one BOS, if the template or the tokenizer asks for any."""
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        bos = self.tokenizer.bos_token_id
        while tokens[:2] == [bos, bos]:
            del tokens[0]
        return [bos, *tokens] if self._adds_bos and tokens[:1] != [bos] else tokens

    def _apply_template(self, messages: Sequence[dict[str, Any]], reply: bool = True) -> str:
        return self.tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=reply)

    def _try(self, *turns: tuple[str, str], reply: bool = True) -> str:
        """The rendering, or nothing if the template does not take these turns."""
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return self._apply_template(messages, reply) if self.tokenizer.chat_template else ""
        except TemplateError:
            return ""

    @cached_property
    def _adds_bos(self) -> bool:
        return self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]

    @cached_property
    def _has_system_role(self) -> bool:
        """Some templates refuse a system turn, and some drop it without a word."""
        return _PROBE in self._try(("system", _PROBE), ("user", "a"))
