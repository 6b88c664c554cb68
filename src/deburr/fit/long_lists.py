"""What the fit learns from a long list of markers: to choose as the original would if they were banned.

A reply holds only a few of thousands of markers, but at every token some are among the original's next choices.
"""

import random
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import ClassVar

import torch
from torch import Tensor

from deburr.data.encoded import Prompt
from deburr.edit.live import Subject
from deburr.fit.lessons import Tutor
from deburr.fit.losses import Aims, Term, avoiding
from deburr.fit.state import Lesson
from deburr.measure.divergence import logits_of
from deburr.measure.passages import Phrase
from deburr.measure.replies import Outcome

_REPLIES = 3  # in a group
_CHOICES, _UNLIKELY = 24, 0.002  # of the original's next tokens, those that are looked at
_LOOK_BACK = 8  # tokens
_NO_CHOICE = 0.9  # with more of the probability banned, nothing sensible is left
_PER_TOKEN = 1 / 40  # of the stillness of a held passage


class ListTutor(Tutor):
    samples: ClassVar[int] = 384
    whole: ClassVar[bool] = True

    def terms(self, lesson: Lesson, aims: Aims, chance: random.Random) -> list[Term]:
        # The later ones are the edit's own, and show where it goes instead.
        replies = [lesson.replies[-1 - int(len(lesson.replies) * chance.random() ** 1.5)] for _ in range(_REPLIES)]
        passages, temperature = [reply.passage for reply in replies], self._replies.decoding.temperature
        references = logits_of(Subject(self.variation.engine), passages)
        return [
            avoiding(passage, reference, self._banned(reply, reference / temperature), _PER_TOKEN * aims.stillness)
            for reply, passage, reference in zip(replies, passages, references)
        ]

    def _lesson(self, prompts: list[Prompt], outcomes: list[Outcome], chance: random.Random) -> Lesson:
        answers, replies = self._replies.answers, []
        for prompt, reply in zip(prompts, (outcome.reply for outcome in outcomes)):
            start = answers.start(answers.opened_by(prompt.tokens), reply.tokens)
            if start is not None and start < len(reply.tokens):
                replies.append(Phrase(prompt.tokens + reply.tokens, len(reply.tokens) - start))
        return Lesson([], replies=replies if any(outcome.finding.shown for outcome in outcomes) else [])

    def _banned(self, reply: Phrase, logits: Tensor) -> Tensor:
        """Rows and tokens: [2, bans]."""
        shares, said = logits.float().softmax(-1), reply.tokens[-reply.length :]
        likeliest = shares.topk(min(_CHOICES, shares.shape[1]))
        choices = [
            (row, token)
            for row, (values, tokens) in enumerate(zip(*(part.tolist() for part in likeliest)))
            for share, token in zip(values, tokens)
            if share > _UNLIKELY
        ]
        bans = torch.tensor(
            sorted({*self._completing(said, choices), *self._beginning(said, shares)}), dtype=torch.long
        )
        rows, tokens = bans.view(-1, 2).T
        lost = torch.zeros(len(said)).index_add_(0, rows, shares[rows, tokens].cpu())
        return torch.stack((rows, tokens))[:, lost[rows] < _NO_CHOICE]

    def _completing(self, said: list[int], choices: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """The choices that are a whole last word of a marker. Banning part of a word would only misspell it."""
        before = ["".join(map(self._piece, said[max(row - _LOOK_BACK, 0) : row])) for row in range(len(said))]
        # What stands before the look-back is not the reply's start, and what follows is not its end.
        texts = [("x " * (row > _LOOK_BACK) + before[row], self._piece(token)) for row, token in choices]
        findings = self.habit.detector.find_all([("", f"{left}{piece} x") for left, piece in texts])
        for choice, (left, piece), finding in zip(choices, texts, findings):
            ends_here = any(len(left) < end <= len(left) + len(piece) for _, end in finding.spans)
            if ends_here and not (left[-1:].isalpha() and piece[:1].isalpha() and piece.isascii()):
                yield choice

    def _beginning(self, said: list[int], shares: Tensor) -> Iterator[tuple[int, int]]:
        """Of each marker that the reply does hold, the token at which the model had most choice."""
        pieces = list(map(self._piece, said))
        ends, own = list(accumulate(map(len, pieces))), shares[range(len(said)), said].tolist()
        for start, end in self.habit.detector.find("", "".join(pieces)).spans:
            inside = [row for row, at in enumerate(ends) if start < at and at - len(pieces[row]) < end]
            if words := [row for row in inside if row == inside[0] or not pieces[row][:1].isalpha()]:
                row = min(words, key=own.__getitem__)
                yield row, said[row]

    def _piece(self, token: int) -> str:
        """The token's text within a reply, where some tokenizers give it a space that it lacks alone."""
        if token not in self._pieces:
            decode, lead = self.variation.engine.decode, self._lead
            self._pieces[token] = decode([*lead, token]).removeprefix(decode(lead))
        return self._pieces[token]

    @cached_property
    def _pieces(self) -> dict[int, str]:
        return {}

    @cached_property
    def _lead(self) -> list[int]:
        return self.variation.engine.tokenizer.encode("a", add_special_tokens=False)
