"""Token sequences that are scored by reading them, and what a study stores of the original's replies."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from deburr.results import Baseline


@dataclass(frozen=True)
class Passage:
    """A sequence, and how many of its last positions are scored."""

    tokens: list[int]
    scored: int

    def shortened(self, scored: int) -> "Passage":
        cut = max(self.scored - scored, 0)
        return Passage(self.tokens[: len(self.tokens) - cut], self.scored - cut)


def unzipped(passages: Sequence[Passage]) -> tuple[list[list[int]], list[int]]:
    return [passage.tokens for passage in passages], [passage.scored for passage in passages]


@dataclass(frozen=True)
class Slip:
    """The words with which a reply slipped into a habit."""

    tokens: list[int]  # the prompt, and the reply up to the end of its first marker
    length: int  # of the marker and its lead-in
    opens_reply: bool

    @property
    def passage(self) -> Passage:
        return Passage(self.tokens[:-1], self.length)

    def logprobs(self, logits: Tensor) -> Tensor:
        """Of each of its tokens, from the logits of its passage."""
        targets = torch.tensor(self.tokens[-self.length :], device=logits.device)
        return logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]


@dataclass(frozen=True)
class Original:
    """The unedited model on the search prompts."""

    scores: Baseline
    marked: dict[str, list[int]]  # by habit: the prompts whose reply shows it
    slips: dict[str, list[Slip]]  # a few for each habit
    passages: list[Passage]  # of the neutral prompts
