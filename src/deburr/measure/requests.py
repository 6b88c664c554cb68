"""Prompts that ask for a habit. There it must stay."""

import random
import re
from collections.abc import Sequence
from statistics import median

from deburr.data.conversation import Conversation
from deburr.data.encoded import Prompt
from deburr.data.variety import REQUESTS, requesting
from deburr.edit.live import Subject
from deburr.engine import Engine
from deburr.habits.habit import Habit, Task
from deburr.measure.passages import Asking
from deburr.measure.replies import Outcome, Replies

_TRIED, _TOKENS = 12, 48  # prompts of each kind
_COPIES = 6
_AT_LEAST, _ABOVE_THE_REST = 0.4, 0.3


def asked_prompts(
    engine: Engine, task: Task, asking: Asking, about: Sequence[Prompt], count: int, chance: random.Random
) -> list[Prompt]:
    kinds = [kind for kind in asking.kinds for _ in REQUESTS.get(kind, ())]
    asked = (
        requesting(chance.choice(about).conversation, chance.choice(kinds), asking.words, chance)
        for _ in range(count if kinds else 0)
    )
    # There are few ways to ask for a word, and a handful of replies could show nothing.
    return encoded(engine, task, (list(dict.fromkeys(asked)) * _COPIES)[:count])


def find_asking(engine: Engine, task: Task, habit: Habit, outcomes: Sequence[Outcome]) -> Asking:
    """Tries each built-in kind of request on neutral prompts. `outcomes` show which words the markers match."""
    words = sorted({word for outcome in outcomes for word in _marked_words(outcome)})
    chance, kinds = random.Random(task.conditions.decoding.seed), [k for k in REQUESTS if words or k != "word"]
    tried = {
        kind: asked_prompts(engine, task, Asking([kind], words), task.neutral.fit, _TRIED, chance) for kind in kinds
    }
    replies = Replies(engine, habit.detector, task.conditions.decoding)
    prompts, tokens = [one for some in tried.values() for one in some], task.conditions.max_new_tokens
    tokens = min(_TOKENS, tokens) if habit.detector.instant else tokens
    shown = (outcome.finding.shown for outcome in replies.draw(Subject(engine), prompts, tokens, key="requests"))
    rates = {kind: sum(next(shown) for _ in some) / max(len(some), 1) for kind, some in tried.items()}
    bar = max(_AT_LEAST, median(rates.values()) + _ABOVE_THE_REST)
    return Asking([kind for kind, rate in rates.items() if rate >= bar], words)


def encoded(engine: Engine, task: Task, conversations: Sequence[Conversation]) -> list[Prompt]:
    """Those that leave room for a reply."""
    prompts = [Prompt(one, engine.chat.encode(one, reply_prefix=task.conditions.reply_prefix)) for one in conversations]
    return [prompt for prompt in prompts if engine.room_after(len(prompt.tokens)) >= task.conditions.max_new_tokens]


def _marked_words(outcome: Outcome) -> list[str]:
    texts = (
        outcome.answer[start:end] + re.split(r"\W", outcome.answer[end:])[0] for start, end in outcome.finding.spans
    )
    return [text.lower() for text in texts if re.fullmatch(r"[^\W\d][\w '’-]*", text)]
