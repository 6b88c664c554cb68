"""Lanes whose keys lie in the slot cache, for the runners that replace the model's attention."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from transformers import DynamicCache

from deburr.engine import attention
from deburr.engine.rows import Rows
from deburr.engine.runners.calls import ModelCall
from deburr.engine.slots import SlotCache
from deburr.engine.step import Feed, Lane, Unsupported


class SlottedLanes:
    def __init__(self, call: ModelCall) -> None:
        self.call, self._slots, self._bytes_per_token = call, SlotCache(0), 0
        layers = DynamicCache(config=call.model.config).layers
        self._windows = [getattr(layer, "sliding_window", None) for layer in layers]

    @contextmanager
    def session(self, capacity: int, gradients: bool = False, rows: Rows | None = None) -> Iterator[None]:
        in_one_block = self.call.device.type == "cpu" and not gradients  # autograd needs a tensor for each layer
        self._slots = SlotCache(capacity, self._bytes_per_token if in_one_block else 0)
        try:
            with self.call.prepared(attention.NAME):
                yield
            self._bytes_per_token = self.bytes_per_token()
        finally:
            self._slots = SlotCache(0)

    def bytes_per_token(self) -> int:
        return self._bytes_per_token or self._slots.bytes_per_token()

    def open(self, prompt_length: int, room: int = 0, parent: Lane | None = None, shared: int = 0) -> Lane:
        lane = Lane(prompt_length)
        if parent is not None:
            lane = Lane(prompt_length, parent.tokens[:shared], self._slots.share(parent.slots[:shared]), parent.state)
        self._reserve(lane, room)
        return lane

    def close(self, lane: Lane) -> None:
        lane.state = None
        self._slots.release(lane.slots)

    @contextmanager
    def attending(self, feeds: Sequence[Feed]) -> Iterator[attention.Pass]:
        """While this is open, the model's attention serves these feeds."""
        for feed in feeds:
            self._reserve(feed.lane, len(feed.lane.tokens) + len(feed.tokens))
        step = self._pass(feeds)
        token = attention.current_pass.set(step)
        try:
            yield step
        finally:
            attention.current_pass.reset(token)

    def _pass(self, feeds: Sequence[Feed]) -> attention.Pass:
        return attention.Pass(feeds, self._slots, self._windows)

    def _reserve(self, lane: Lane, length: int) -> None:
        if length > len(lane.slots):
            lane.slots = np.concatenate((lane.slots, self._slots.take(length - len(lane.slots))))


class CacheWithoutKeys(DynamicCache):
    """Leaves keys and values to the attention call."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if attention.current_pass.get().calls:
            raise Unsupported("its layers read positions from the cache")
        return 0
