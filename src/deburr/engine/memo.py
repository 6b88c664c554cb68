"""Keeps what the first layers computed for a pass, and skips them when the same pass comes again."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from deburr.batching import BatchPlanner
from deburr.engine.attention import Pass
from deburr.engine.overrides import overridden
from deburr.engine.recognition import same_code
from deburr.engine.slots import index_on
from deburr.engine.step import Feed

_PASSES_KEPT = 64


@dataclass(frozen=True)
class _Kept:
    hidden: Tensor
    cached: list[tuple[Tensor, Tensor]]  # each skipped layer's new keys and values


class LayerMemo:
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        # Other kinds of layer may hand later ones more than the residual stream.
        self._layers = layers if all(same_code(type(layer), LlamaDecoderLayer) for layer in layers) else []
        self._kept: dict[bytes, _Kept] = {}
        self._request: tuple[int, BatchPlanner] | None = None
        self._history = b""

    @contextmanager
    def below(self, depth: int, planner: BatchPlanner) -> Iterator[None]:
        self._request = (depth, planner) if depth and self._layers else None
        try:
            yield
        finally:
            self._request = None

    def start_session(self) -> None:
        self._history = b""

    def clear(self) -> None:
        self._kept.clear()

    @contextmanager
    def around(self, step: Pass, feeds: Sequence[Feed]) -> Iterator[None]:
        if self._request is None:
            yield
            return
        depth, planner = self._request
        # A pass also reads what earlier passes of its session wrote, so they are part of its name.
        parts = np.array([depth, *(token for feed in feeds for token in feed.tokens)]), step.spans, step.table
        self._history = hashlib.sha256(self._history + b"|".join(part.tobytes() for part in parts)).digest()
        kept = self._kept.pop(self._history, None)
        with self._record(step, depth, planner) if kept is None else self._replay(step, depth, kept):
            yield

    @contextmanager
    def _record(self, step: Pass, depth: int, planner: BatchPlanner) -> Iterator[None]:
        outputs: list[Tensor] = []
        with self._layers[depth - 1].register_forward_hook(lambda _, __, output: outputs.append(output)):
            yield
        if planner.allow_cache(4 * len(step.written) * step.cache.bytes_per_token(), self.clear):
            layers = [(keys, values, index_on(step.written, keys.device)) for keys, values in step.cache.layers[:depth]]
            self._kept[self._history] = _Kept(outputs[0], [(keys[:, at], values[:, at]) for keys, values, at in layers])
            if len(self._kept) > _PASSES_KEPT:
                del self._kept[next(iter(self._kept))]

    @contextmanager
    def _replay(self, step: Pass, depth: int, kept: _Kept) -> Iterator[None]:
        self._kept[self._history] = kept
        for keys, values in kept.cached:
            stores = step.next_layer(values, len(keys), keys.shape[2], values.shape[2])
            for store, part in zip(stores, (keys, values)):
                store.index_copy_(1, index_on(step.written, store.device), part)
        with overridden([(layer, "forward", lambda *_, **__: kept.hidden) for layer in self._layers[:depth]]):
            yield
