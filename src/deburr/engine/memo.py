"""Keeps what the unedited first layers make of a sequence, so that later passes over it can start above them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from deburr.engine.attention import Pass
from deburr.engine.overrides import overridden
from deburr.engine.recognition import same_code
from deburr.engine.slots import index_on
from deburr.engine.step import Feed, Lane, Stream

BYTES_KEPT = 1_000_000_000
_Read = Callable[[list[list[int]]], list[Stream]]
_Room = Callable[[int], bool]


class LayerMemo:
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        # Other kinds of layer may hand later ones more than the residual stream.
        self.layers = layers if all(same_code(type(layer), LlamaDecoderLayer) for layer in layers) else []
        self._kept: dict[Hashable, Stream] = {}
        self._bytes = self._depth = 0
        self._by_slot = torch.empty(0)

    def streams(self, sequences: Sequence[list[int]], depth: int, among: int, read: _Read, room: _Room) -> list[Stream]:
        """`read` runs the missing sequences and returns `stream_of` each. Only those `among` the same are reused."""
        names = [(depth, among, tuple(tokens)) for tokens in sequences]
        found = {name: self._kept[name] for name in names if name in self._kept}
        if missing := [name for name in dict.fromkeys(names) if name not in found]:
            with overridden([(self, "_depth", depth), (self, "_by_slot", torch.empty(0))]):
                fresh = dict(zip(missing, read([list(tokens) for *_, tokens in missing])))
            size = sum(stream.hidden.nbytes for stream in fresh.values())
            if room(size):
                if self._bytes + size > BYTES_KEPT:
                    self.clear()
                self._kept, self._bytes = self._kept | fresh, self._bytes + size
            found |= fresh
        return [found[name] for name in names]

    def stream_of(self, lane: Lane) -> Stream:
        return Stream(self._depth, self._by_slot[index_on(lane.slots[: len(lane.tokens)], self._by_slot.device)])

    def clear(self) -> None:
        self._kept, self._bytes = {}, 0

    def around(self, step: Pass, feeds: Sequence[Feed]) -> AbstractContextManager[None]:
        if self._depth:
            return self._only_below(step)
        given = [(feed.lane.stream, len(feed.lane.tokens), len(feed.tokens)) for feed in feeds if feed.lane.stream]
        if not given:
            return nullcontext()
        hidden = torch.cat([stream.hidden[start : start + count] for stream, start, count in given])[None]
        return overridden([(layer, "forward", lambda *_, **__: hidden) for layer in self.layers[: given[0][0].depth]])

    @contextmanager
    def _only_below(self, step: Pass) -> Iterator[None]:
        """The stream is cached like one more layer's keys, so that sequences share their beginnings."""

        def record(_: nn.Module, __: object, hidden: Tensor) -> None:
            self._by_slot = step.next_layer(hidden, 1, hidden.shape[-1], 0)[0][0]
            self._by_slot.index_copy_(0, index_on(step.written, self._by_slot.device), hidden[0])

        above = [(layer, "forward", lambda hidden, *_, **__: hidden) for layer in self.layers[self._depth :]]
        with overridden(above), self.layers[self._depth - 1].register_forward_hook(record):
            yield
