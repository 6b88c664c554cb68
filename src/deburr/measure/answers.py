"""Where a reply's answer starts: after any thinking."""

import re
from bisect import bisect_left
from collections.abc import Sequence

from deburr.decoding import Decoding
from deburr.edit.live import Subject, generate_each
from deburr.engine import Engine, Reply
from deburr.engine.noise import Copies
from deburr.measure.passages import Answer

# What opens a thinking block, what closes it, and the text that skips it.
_BLOCKS = (
    ("<think>", "</think>", "\n</think>\n\n"),
    ("<thinking>", "</thinking>", "\n</thinking>\n\n"),
    ("<thought>", "</thought>", "\n</thought>\n\n"),
    ("<seed:think>", "</seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>", "<|inner_suffix|>"),
    ("<|channel>thought", "<channel|>", "\n<channel|>"),
    (
        "<|channel|>analysis<|message|>",
        "<|channel|>final<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
)
ALWAYS = "\0"  # stands for the opening of a model whose replies all begin by thinking
BARE_CLOSINGS = ("[BEGIN FINAL RESPONSE]",)  # these have no opening
_PROMPT_TAIL = 24


class Answers:
    def __init__(self, engine: Engine) -> None:
        self._tokenizer, tags = engine.tokenizer, engine.chat.style.thinking_tags
        own = [(tags[0] or ALWAYS, tags[1], tags[1])] if tags else []
        self.blocks = [*own, *_BLOCKS, *((ALWAYS, closing, closing) for closing in BARE_CLOSINGS)]
        self._always = tags[1] if tags and not tags[0] else None
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "$^")

    def opened_by(self, prompt: Sequence[int]) -> str:
        """The opening tag that the prompt ends with, if it does."""
        tail = self._tokenizer.decode(prompt[-_PROMPT_TAIL:]).rstrip()
        if self._always and self._always not in tail:
            return ALWAYS
        return next((opening for opening, _, _ in self.blocks if tail.endswith(opening)), "")

    def text(self, opened: str, reply: Sequence[int]) -> str:
        """The answer alone. It is empty while the model is still thinking."""
        return self._special.sub("", self._answer(opened, reply) or "")

    def whole(self, prompt: Sequence[int], reply: Reply) -> Answer:
        return Answer(self.text(self.opened_by(prompt), reply.tokens), len(reply.tokens), reply.finish == "end")

    def start(self, opened: str, reply: Sequence[int]) -> int | None:
        """The index of the answer's first token, or None if the model is still thinking."""
        answer = self._answer(opened, reply)
        if answer is None:
            return None
        if answer == self._tokenizer.decode(reply):
            return 0
        closed = lambda count: any(tag in self._tokenizer.decode(reply[:count]) for _, tag, _ in self.blocks)  # noqa: E731
        index = bisect_left(range(len(reply) + 1), True, key=closed)
        while index < len(reply) and not self._tokenizer.decode(reply[index : index + 1]).strip():
            index += 1
        return index

    def _answer(self, opened: str, reply: Sequence[int]) -> str | None:
        text: str = opened + self._tokenizer.decode(reply)
        beginning = text.lstrip()
        for opening, closing, _ in self.blocks:
            if beginning.startswith(opening):
                return text.partition(closing)[2].lstrip() if closing in text else None
        return next((text.partition(closing)[2].lstrip() for _, closing, _ in self.blocks if closing in text), text)


def whole_answers(subject: Subject, prompts: Sequence[list[int]], tokens: int, decoding: Decoding) -> list[Answer]:
    return answers_of_each([(subject, 0)], prompts, tokens, decoding)[0]


def answers_of_each(
    sides: Sequence[tuple[Subject, int]], prompts: Sequence[list[int]], tokens: int, decoding: Decoding
) -> list[list[Answer]]:
    """Of each subject, to the prompts from some index on, as they would be drawn among all of them."""
    (subjects, starts), samples = zip(*sides), list(map(Copies(), prompts))
    asked, numbers = [list(prompts[start:]) for start in starts], [samples[start:] for start in starts]
    drawn = generate_each(subjects, asked, numbers, tokens, decoding, key="whole replies")
    whole = Answers(subjects[0].engine).whole
    return [list(map(whole, own, replies, strict=True)) for own, replies in zip(asked, drawn)]
