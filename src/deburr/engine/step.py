"""What goes into one forward pass."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Stream:
    """A whole sequence's residual stream after the first `depth` layers."""

    depth: int
    hidden: Tensor  # [tokens, width]


@dataclass(eq=False)
class Lane:
    """One sequence's place in a runner."""

    prompt_length: int
    tokens: list[int] = field(default_factory=list)  # those the model has read
    slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # where its keys lie, by position
    state: tuple[Any, int] | None = None  # the model's own cache, and this sequence's row in it
    variant: int = 0  # which of several edits it meets
    stream: Stream | None = None  # if it is known, the layers below it are skipped


@dataclass(slots=True)
class Feed:
    """New tokens for a lane. Outputs are wanted for the last `keep` of them."""

    lane: Lane
    tokens: list[int]
    keep: int


class Unsupported(Exception):
    """The model does something that this runner cannot serve exactly."""
