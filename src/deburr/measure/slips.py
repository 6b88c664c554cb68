"""Where a model's own replies slip into a habit, and how likely those words still are."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from deburr.data.encoded import Prompt
from deburr.edit.live import Subject
from deburr.measure.answers import Answers
from deburr.measure.passages import Phrase, Slip, unzipped
from deburr.measure.replies import Outcome

_LEAD_IN = 3  # tokens before the marker, where the model commits to it
_LONGEST_MARKER = 12


def slips_in(
    answers: Answers, prompts: Sequence[Prompt], outcomes: Sequence[Outcome], lead_in: int = _LEAD_IN
) -> list[Slip]:
    return [
        _first_slip(answers, p.tokens, outcome, lead_in)
        for p, outcome in zip(prompts, outcomes)
        if outcome.finding.spans
    ]


def _first_slip(answers: Answers, prompt: list[int], outcome: Outcome, lead_in: int) -> Slip:
    reply, opened = outcome.reply.tokens, answers.opened_by(prompt)
    first = answers.start(opened, reply) or 0

    def reaching(characters: int) -> int:
        """The fewest tokens that spell so much of the answer."""
        length = lambda end: len(answers.text(opened, reply[:end]).rstrip("\ufffd"))  # noqa: E731
        return bisect_left(range(len(reply)), characters, min(first + 1, len(reply)), key=length)

    begins, ends = min(outcome.finding.spans, key=lambda span: span[1])
    begins = min(ends - len(outcome.answer[begins:ends].lstrip()), ends - 1)
    end = reaching(ends)
    start = max(max(reaching(begins + 1) - 1, end - _LONGEST_MARKER) - lead_in, min(first, end - 1))
    return Slip(prompt + reply[:end], end - start, start == first)


def logprobs_of(subject: Subject, phrases: Sequence[Phrase], temperature: float = 1.0, **options: Any) -> list[float]:
    """Of each whole phrase."""

    def total(row: int, logits: Tensor) -> float:
        return float(phrases[row].logprobs(logits if temperature == 1 else logits / temperature).sum())

    return subject.read(*unzipped([phrase.passage for phrase in phrases]), total, **options)


def margin(subject: Subject, slips: Sequence[Phrase]) -> float:
    """The mean negative log-probability of the slips: how far the model is from saying them."""
    return -sum(logprobs_of(subject, slips, repeated=True, key="margin")) / len(slips)
