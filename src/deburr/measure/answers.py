"""Where a reply's answer starts: after a thinking block, and after what every reply begins with."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence

from deburr.decoding import Decoding
from deburr.edit.live import Subject
from deburr.engine import Engine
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
    ("<|channel>thought", "<channel|>", "\n<channel|>"),
    (
        "<|channel|>analysis<|message|>",
        "<|channel|>final<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
)
_PROMPT_TAIL = 8
_PREFIX_HORIZON = 16


class Answers:
    def __init__(self, engine: Engine) -> None:
        self._tokenizer = engine.tokenizer
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "$^")

    def opened_by(self, prompt: Sequence[int]) -> str:
        """The opening tag that the prompt ends with, if it does."""
        tail = self._tokenizer.decode(prompt[-_PROMPT_TAIL:]).rstrip()
        return next((opening for opening, _, _ in _BLOCKS if tail.endswith(opening)), "")

    def text(self, opened: str, reply: Sequence[int]) -> str:
        """The answer alone. It is empty while the model is still thinking."""
        return self._special.sub("", self._answer(opened, reply) or "")

    def start(self, opened: str, reply: Sequence[int]) -> int | None:
        """The index of the answer's first token, or None if the model is still thinking."""
        answer = self._answer(opened, reply)
        if answer is None:
            return None
        if answer == self._tokenizer.decode(reply):
            return 0
        closed = lambda count: any(tag in self._tokenizer.decode(reply[:count]) for _, tag, _ in _BLOCKS)  # noqa: E731
        index = bisect_left(range(len(reply) + 1), True, key=closed)
        while index < len(reply) and not self._tokenizer.decode(reply[index : index + 1]).strip():
            index += 1
        return index

    def _answer(self, opened: str, reply: Sequence[int]) -> str | None:
        text: str = opened + self._tokenizer.decode(reply)
        beginning = text.lstrip()
        for opening, closing, _ in _BLOCKS:
            if beginning.startswith(opening):
                return text.partition(closing)[2].lstrip() if closing in text else None
        return text


def whole_answers(
    subject: Subject, prompts: Sequence[list[int]], tokens: int, decoding: Decoding, start: int = 0
) -> list[Answer]:
    """To the prompts from `start` on, as they would be drawn among all of them."""
    samples, prompts, answers = list(map(Copies(), prompts))[start:], prompts[start:], Answers(subject.engine)
    replies = subject.generate(prompts, tokens, decoding, samples=samples, key="whole replies")
    return [
        Answer(answers.text(answers.opened_by(prompt), reply.tokens), len(reply.tokens), reply.finish == "end")
        for prompt, reply in zip(prompts, replies)
    ]


def detect_reply_prefix(engine: Engine, prompts: Sequence[list[int]], is_habit: Callable[[str], bool]) -> str:
    """Text to put after every prompt so that the next token is the first of the answer.

    A thinking block is closed at once, whoever opens it. Otherwise it is what all these replies begin with.
    """
    opened = Answers(engine).opened_by(prompts[0])
    shared, diverges = "", False
    if not opened:
        horizon = min(_PREFIX_HORIZON, engine.room_after(max(map(len, prompts))))
        replies = [reply.tokens for reply in engine.generate(prompts, horizon, key="reply prefix")]
        common = os.path.commonprefix(replies)
        shared, diverges = engine.tokenizer.decode(common), len(common) < min(map(len, replies))
    for opening, closing, skip in _BLOCKS:
        if (opened + shared).lstrip().startswith(opening) and closing not in shared:
            return skip if opened else shared[: shared.index(opening) + len(opening)] + skip
    enough = len({tuple(prompt) for prompt in prompts}) >= 8
    return shared if diverges and enough and not is_habit(shared) and "\ufffd" not in shared else ""
