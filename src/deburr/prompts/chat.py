"""Prompts through the model's chat template."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from deburr.errors import InputError

Message = dict[str, str]
_PROBE = "deburr-probe"


def require_room(where: str, length: int, reply_tokens: int, context: int | None) -> None:
    if context is not None and length + reply_tokens > context:
        reply = f" and its reply may take {reply_tokens} more" if reply_tokens else ""
        raise InputError(f"{where} is too long: it has {length} tokens{reply}, but the model holds {context}")


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def encode(self, prompt: str, system_prompt: str = "", reply_prefix: str = "") -> list[int]:
        return self.tokenize(self.render([{"role": "user", "content": prompt}], system_prompt) + reply_prefix)

    def render(self, turns: Sequence[Message], system_prompt: str = "") -> str:
        """The text that the model continues."""
        if not self.tokenizer.chat_template:
            return "\n\n".join(filter(None, (system_prompt, *(turn["content"] for turn in turns))))
        if system_prompt and self._has_system_role:
            turns = [{"role": "system", "content": system_prompt}, *turns]
        elif system_prompt:
            turns = [{**turns[0], "content": f"{system_prompt}\n\n{turns[0]['content']}"}, *turns[1:]]
        try:
            return self._apply_template(turns)
        except TemplateError as error:
            raise InputError(f"the model's chat template failed: {error}") from error

    def tokenize(self, text: str) -> list[int]:
        """Token ids with exactly one BOS, if the template or the tokenizer asks for any."""
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        bos = self.tokenizer.bos_token_id
        while tokens[:2] == [bos, bos]:
            del tokens[0]
        return [bos, *tokens] if self._adds_bos and tokens[:1] != [bos] else tokens

    @cached_property
    def turn_ends(self) -> frozenset[int]:
        """The special token with which the template closes an assistant's turn, if it does."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _PROBE}]
        try:
            text = self.tokenizer.apply_chat_template(turns, tokenize=False) if self.tokenizer.chat_template else ""
        except TemplateError:
            return frozenset()
        after, added = text.partition(_PROBE)[2].lstrip(), self.tokenizer.added_tokens_decoder
        return frozenset(number for number, token in added.items() if token.special and after.startswith(token.content))

    def _apply_template(self, turns: Sequence[Message]) -> str:
        return self.tokenizer.apply_chat_template(list(turns), tokenize=False, add_generation_prompt=True)

    @cached_property
    def _adds_bos(self) -> bool:
        return self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]

    @cached_property
    def _has_system_role(self) -> bool:
        """Some templates refuse a system turn, and some drop it without a word."""
        marker = "deburr-system-turn"
        try:
            return marker in self._apply_template(
                [{"role": "system", "content": marker}, {"role": "user", "content": "a"}]
            )
        except TemplateError:
            return False
