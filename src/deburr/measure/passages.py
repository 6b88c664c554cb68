"""Token sequences that are scored by reading them, and what a study stores of the original's replies."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from deburr.data.encoded import Prompt
from deburr.results import Baseline


@dataclass(frozen=True)
class Passage:
    """A sequence, and how many of its last positions are scored."""

    tokens: list[int]
    scored: int

    def shortened(self, scored: int) -> Passage:
        cut = max(self.scored - scored, 0)
        return Passage(self.tokens[: len(self.tokens) - cut], self.scored - cut)


def unzipped(passages: Sequence[Passage]) -> tuple[list[list[int]], list[int]]:
    return [passage.tokens for passage in passages], [passage.scored for passage in passages]


@dataclass(frozen=True)
class Phrase:
    """The last tokens of a sequence."""

    tokens: list[int]
    length: int

    @property
    def passage(self) -> Passage:
        return Passage(self.tokens[:-1], self.length)

    def logprobs(self, logits: Tensor) -> Tensor:
        """Of each of its tokens, from the logits of its passage."""
        targets = torch.tensor(self.tokens[-self.length :], device=logits.device)
        return logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]


@dataclass(frozen=True)
class Slip(Phrase):
    """The words with which a reply slipped into a habit."""

    opens_reply: bool
    better: Phrase | None = None  # what it could have said there instead
    opens_sentence: bool = False  # a later one
    sequel: Phrase | None = None  # how the better reply goes on, or ends, after one of its later sentences


@dataclass(frozen=True)
class Answer:
    """A whole reply, as it is compared."""

    text: str
    tokens: int
    finished: bool


@dataclass(frozen=True)
class Asking:
    """How a prompt asks for a habit."""

    kinds: list[str]  # of the built-in requests
    words: list[str]  # that its markers match


@dataclass(frozen=True)
class Probes:
    """Variations of a habit's search prompts on which the original shows it. They tell if its removal carries over."""

    prompts: list[Prompt]
    tokens: int  # of a reply
    asked: list[Prompt]  # these ask for it
    complied: int  # so many of the original's replies to those


@dataclass(frozen=True)
class Original:
    """The unedited model on the search prompts."""

    scores: Baseline
    marked: dict[str, list[int]]  # by habit: the prompts whose reply shows it
    slips: dict[str, list[Slip]]  # a few for each habit
    passages: list[Passage]  # of the neutral prompts, and of built-in ones
    answers: dict[str, list[Answer]] = field(default_factory=dict)  # by habit
    asking: dict[str, Asking] = field(default_factory=dict)
