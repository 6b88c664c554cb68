"""Rows of the model's own caches, regrouped without knowing what a family keeps in them."""

import copy
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin

from deburr.engine.step import Feed

_CONTAINERS = (Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin)


def hand_out(cache: Any, feeds: Sequence[Feed]) -> None:
    for row, feed in enumerate(feeds):
        feed.lane.state = cache, row


def gathered(feeds: Sequence[Feed]) -> Any:
    """A cache made of the lanes' rows of other caches, in order."""
    rows = [feed.lane.state for feed in feeds if feed.lane.state is not None]
    runs = [list(run) for _, run in groupby(rows, key=lambda row: id(row[0]))]
    caches, indices = [run[0][0] for run in runs], [[index for _, index in run] for run in runs]
    if len(caches) == 1 and indices[0] == list(range(len(next(_tensors(caches[0]), ())))):
        return caches[0]
    return _merge(caches, indices)


def size_in_bytes(cache: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(cache))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield from [value] if value.ndim > 1 else []
    elif isinstance(value, _CONTAINERS):
        yield from _tensors(vars(value))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _merge(values: list[Any], indices: list[list[int]]) -> Any:
    first = values[0]
    if isinstance(first, Tensor):
        if first.ndim < 2:  # a counter, not one entry per row
            return first.clone()
        parts = [value[rows] for value, rows in zip(values, indices)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)
    if isinstance(first, dict):
        return {key: _merge([value[key] for value in values], indices) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(_merge(list(items), indices) for items in zip(*values))
    if isinstance(first, _CONTAINERS):
        merged = copy.copy(first)
        vars(merged).update(_merge([vars(value) for value in values], indices))
        return merged
    return first
