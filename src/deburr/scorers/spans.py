"""The words with which a model's own reply slipped into the behaviour, and how likely they still are."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from deburr.edit import Subject
from deburr.scorers.behaviour import MARKED, Behaviour, Outcome

_LEAD_IN = 3  # tokens before the marker, where the model commits to it
_LONGEST_MARKER = 12


@dataclass(frozen=True)
class Span:
    tokens: list[int]  # the prompt, and the reply up to the end of its first marker
    length: int  # of the marker and its lead-in
    opens_reply: bool

    def logprobs(self, logits: Tensor) -> Tensor:
        """Of each of the span's tokens, from the logits that predict them."""
        targets = torch.tensor(self.tokens[-self.length :], device=logits.device)
        return logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]


@dataclass(frozen=True)
class MarginProbe:
    """Marked phrases of the original, and how unlikely the fitted edit makes them.

    The gentlest edit that just passes the search prompts fails on other wording, so a trial must keep this margin.
    """

    spans: list[Span]
    fitted: float


def marked_spans(behaviour: Behaviour, prompts: Sequence[list[int]], outcomes: Sequence[Outcome]) -> list[Span]:
    marked = [(prompt, outcome.reply.tokens) for prompt, outcome in zip(prompts, outcomes) if outcome.failure == MARKED]
    return [_first_span(behaviour, prompt, reply) for prompt, reply in marked]


def _first_span(behaviour: Behaviour, prompt: list[int], reply: list[int]) -> Span:
    answers, opened = behaviour.answers, behaviour.answers.opened_by(prompt)
    first = answers.start(opened, reply) or 0

    def marked(start: int, end: int) -> bool:
        return behaviour.markers.found_in(answers.text("", reply[start:end]))

    end = min(bisect_left(range(len(reply) + 1), True, first + 1, key=lambda end: marked(first, end)), len(reply))
    earliest = max(end - _LONGEST_MARKER, first)
    start = next((start for start in range(end - 1, earliest - 1, -1) if marked(start, end)), earliest)
    start = max(start - _LEAD_IN, first)
    return Span(prompt + reply[:end], end - start, start == first)


def margin(subject: Subject, spans: Sequence[Span]) -> float:
    """The mean negative log-probability of the spans: how far the model is from saying them."""
    totals = subject.read(
        [span.tokens[:-1] for span in spans],
        [span.length for span in spans],
        lambda row, logits: float(spans[row].logprobs(logits).sum()),
        repeated=True,
        key="margin",
    )
    return -sum(totals) / len(totals)
