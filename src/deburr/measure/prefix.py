"""Finds how a model's replies begin, so that a study can start scoring at the answer."""

from collections.abc import Callable, Sequence

from deburr.engine import Engine
from deburr.measure.answers import BARE_CLOSINGS, Answers
from deburr.sequences import parting_of

_HORIZON, _SAMPLE = 16, 8  # tokens and prompts


def detect_thinking_tags(engine: Engine, prompts: Sequence[list[int]], tokens: int) -> tuple[str, str] | None:
    """For a model that starts to think with no opening tag, in the prompt or in the reply."""
    answers = Answers(engine)
    if engine.chat.style.thinking_tags or answers.opened_by(prompts[0]):
        return None
    for closing in BARE_CLOSINGS:
        if closing in str(engine.tokenizer.chat_template):
            return "", closing
    replies = engine.generate(prompts[:_SAMPLE], tokens, key="reply prefix")
    texts = [engine.tokenizer.decode(reply.tokens) for reply in replies]
    for opening, closing, _ in answers.blocks:
        if 2 * sum(closing in text and opening not in text for text in texts) > len(texts):
            return "", closing
    return None


def detect_reply_prefix(engine: Engine, prompts: Sequence[list[int]], is_habit: Callable[[str], bool]) -> str:
    """Text to put after every prompt so that the next token is the first of the answer.

    A thinking block is closed at once, whoever opens it. Otherwise it is what all these replies begin with.
    """
    answers = Answers(engine)
    opened, shared, diverges = answers.opened_by(prompts[0]), "", False
    if not opened:
        horizon = min(_HORIZON, engine.room_after(max(map(len, prompts))))
        replies = [reply.tokens for reply in engine.generate(prompts, horizon, key="reply prefix")]
        common = replies[0][: parting_of(*replies)]
        shared, diverges = engine.tokenizer.decode(common), len(common) < min(map(len, replies))
    for opening, closing, skip in answers.blocks:
        if (opened + shared).lstrip().startswith(opening) and closing not in shared:
            begun = "" if opened else shared[: shared.index(opening) + len(opening)]
            # An empty block is a line of its own, as in the templates that can write one.
            on_its_line = opened and engine.tokenizer.decode(prompts[0][-1:]).endswith("\n")
            return begun + "\n" * (opening == "<think>" and not on_its_line) + skip
    enough = len({tuple(prompt) for prompt in prompts}) >= _SAMPLE
    return shared if diverges and enough and not is_habit(shared) and "\ufffd" not in shared else ""
