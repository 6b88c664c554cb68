"""Ways to run the model's own modules over a set of feeds, behind one interface. None of them pads a sequence."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from deburr.engine.rows import Rows
from deburr.engine.runners.calls import ModelCall
from deburr.engine.step import Feed, Lane

WHOLE = 1 << 30  # as a piece size: prompts are never cut
# Recurrent layers round differently at each cut, so their prompts are cut at fixed places whatever the chunk size.
FIXED_PIECE = 256


@dataclass(frozen=True)
class Traits:
    """All that others may ask of a runner."""

    packs: bool = False  # any feeds share a pass, and a lane can start from part of another, or step back
    shares_keys: bool = False  # a fork copies no keys, and lanes of all lengths decode together
    caches: bool = True
    static: bool = False  # it decodes several steps at a time, and each row can have its own edit
    piece: int | None = None  # where prompts must be cut


class Runner(Protocol):
    name: str
    traits: Traits
    call: ModelCall

    def session(self, capacity: int, gradients: bool = False, rows: Rows | None = None) -> AbstractContextManager[None]:
        """Lanes live inside a session, and hold at most `capacity` tokens together. `rows` is for decoding."""

    def open(self, prompt_length: int, room: int = 0, parent: Lane | None = None, shared: int = 0) -> Lane:
        """A lane with room for that many tokens, which starts with the parent's first `shared` ones."""

    def close(self, lane: Lane) -> None: ...

    def forward(self, feeds: Sequence[Feed], residuals: bool = False) -> Tensor:
        """For every kept token in order: its logits, or the residual stream after each layer."""

    def bytes_per_token(self) -> int:
        """Of the engine's own cache."""
