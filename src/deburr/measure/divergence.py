"""How far a model's next-token distributions are from the original's, along the original's own replies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from deburr.batching.planner import Finish
from deburr.edit.live import Subject
from deburr.engine import Engine
from deburr.engine.logits import divergences
from deburr.habits.habit import Conditions
from deburr.measure.answers import Answers
from deburr.measure.passages import Passage, unzipped

_PASSES_AT_ONCE = 4  # of logits
_OPENING_TAG = 8  # tokens: enough to see that a reply opens a thinking block
_PASSES_KEPT = 32


def original_passages(
    engine: Engine, prompts: Sequence[list[int]], tokens: int, conditions: Conditions
) -> list[Passage]:
    """Each prompt with the original's reply, scored at the first `tokens` positions of its answer."""
    answers, original, decoding = Answers(engine), Subject(engine), conditions.decoding
    opened = [answers.opened_by(prompt) for prompt in prompts]

    def enough(index: int, reply: list[int]) -> bool:
        start = answers.start(opened[index], reply) if len(reply) >= max(tokens, _OPENING_TAG) else None
        return start is not None and len(reply) - start >= tokens

    # A reply that goes straight to its answer stops after `tokens`; room for more is set aside only if one does not.
    replies = original.generate(
        prompts, min(max(tokens, _OPENING_TAG), conditions.max_new_tokens), decoding, key="neutral replies"
    )
    if any(answers.start(tag, reply.tokens) != 0 for tag, reply in zip(opened, replies)):
        replies = original.generate(prompts, conditions.max_new_tokens, decoding, decided=enough, key="neutral replies")
    passages = []
    for prompt, tag, reply in zip(prompts, opened, replies):
        start = answers.start(tag, reply.tokens) or 0
        known = reply.tokens if reply.finish == "end" else reply.tokens[:-1]
        known = known[: start + tokens - 1]
        passages.append(Passage(prompt + known, max(len(known) - start, 0) + 1))
    return passages


class Divergence:
    """The original's logits are kept while the planner allows, and computed again when it does not."""

    def __init__(self, original: Engine, passages: Sequence[Passage], reused: bool = True) -> None:
        self.original, self.passages, self._reused = original, passages, reused
        self._kept: dict[tuple[int, int], Tensor] = {}

    def measure(self, subject: Subject, indices: Sequence[int] | None = None) -> list[np.ndarray]:
        """For each passage, KL(original || subject) at each scored position."""
        indices = range(len(self.passages)) if indices is None else indices
        row_bytes = self.original.footprint.per_logits_row
        longest = max((self.passages[index].scored for index in indices), default=1)

        def work(rows: list[int], size: int, finish: Finish) -> None:
            batch = [indices[row] for row in rows]
            # Where rounding follows the batch, only logits from the same batch differ by the edit alone.
            reference = self.reference(batch, among=0 if self.original.invariant else hash(tuple(batch)))
            values = compare(subject, [self.passages[index] for index in batch], reference, self._reused)
            for row, value in zip(rows, values):
                finish(row, value)

        return self.original.planner.run(
            work,
            [longest] * len(indices),
            "reference logits",
            batch_size=max(_PASSES_AT_ONCE * self.original.logit_bytes // (longest * row_bytes), 1),
            estimate=(lambda _: (0, 3 * longest * row_bytes)) if self.original.predicts_memory else None,
        )

    def reference(self, indices: Sequence[int], among: int = 0, unchanged_layers: int = 0) -> list[Tensor]:
        found = {index: self._kept[index, among] for index in indices if (index, among) in self._kept}
        missing = [index for index in dict.fromkeys(indices) if index not in found]
        passages = [self.passages[index] for index in missing]
        fresh = dict(zip(missing, logits_of(Subject(self.original), passages, unchanged_layers=unchanged_layers)))
        size = sum(logits.nbytes for logits in fresh.values())
        if fresh and self._may_keep(size):
            self._kept.update({(index, among): logits for index, logits in fresh.items()})
        found |= fresh
        return [found[index] for index in indices]

    def keep_all(self) -> None:
        """Computes the original's logits now, if all of them can be kept."""
        if self._may_keep(sum(one.scored for one in self.passages) * self.original.footprint.per_logits_row):
            self.reference(range(len(self.passages)))

    def _may_keep(self, size: int) -> bool:
        fits = size + sum(one.nbytes for one in self._kept.values()) <= _PASSES_KEPT * self.original.logit_bytes
        return self._reused and fits and self.original.planner.allow_cache(4 * size, self._kept.clear)

    def release(self) -> None:
        self._kept.clear()


def logits_of(subject: Subject, passages: Sequence[Passage], **options: Any) -> list[Tensor]:
    return subject.read(*unzipped(passages), lambda _, logits: logits, key="divergence", **options)


def compare(
    subject: Subject, passages: Sequence[Passage], reference: Sequence[Tensor], repeated: bool = False
) -> list[np.ndarray]:
    reduce = lambda row, logits: divergences(reference[row], logits)  # noqa: E731
    return subject.read(*unzipped(passages), reduce, repeated=repeated, key="divergence")
