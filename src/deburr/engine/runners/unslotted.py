"""Lanes for the runners that leave attention to the model."""

from contextlib import AbstractContextManager

from deburr.engine.rows import Rows
from deburr.engine.runners.calls import ModelCall
from deburr.engine.step import Feed, Lane


class UnslottedLanes:
    def __init__(self, call: ModelCall) -> None:
        self.call = call

    def session(self, capacity: int, gradients: bool = False, rows: Rows | None = None) -> AbstractContextManager[None]:
        return self.call.prepared()

    def bytes_per_token(self) -> int:
        return 0

    def open(self, prompt_length: int, room: int = 0, parent: Lane | None = None, shared: int = 0) -> Lane:
        return Lane(prompt_length) if parent is None else Lane(prompt_length, parent.tokens[:], state=parent.state)

    def close(self, lane: Lane) -> None:
        lane.state = None


def shape_of(feed: Feed) -> tuple[int, int]:
    """Without padding, only feeds of one shape can share a pass."""
    return len(feed.lane.tokens), len(feed.tokens)
