"""The attention call that replaces the model's own: packed tokens against the slot cache."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from deburr.engine.cpu import arrays
from deburr.engine.rows import length_bucket
from deburr.engine.slots import SlotCache, index_on
from deburr.engine.step import Feed, Unsupported

NAME = "deburr"
_NO_WINDOW = 1 << 30
_NO_SINK = -1e29
_LONG = 128  # cached tokens
_TILES_IN_A_ROW, _FEW_TILES, _MANY_TILES, _MOST_GATHERED = 8, 8, 64, 1 << 16
Rectangle = tuple[np.ndarray, int, int]  # spans, and the new tokens and keys that each is padded to
_POSITION_ARGUMENTS = {"position_ids", "cache_position", "logits_to_keep"}


@dataclass(frozen=True)
class Options:
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


@dataclass(frozen=True)
class _Block:
    """Sequences with about as many new tokens, padded to a rectangle for torch's attention."""

    tokens: Tensor  # [sequences, new]: indices into the pass
    positions: Tensor  # [sequences, new]
    slots: Tensor  # [sequences, length]
    real: Tensor  # indices into the flattened rectangle


class Pass:
    """The layout of one forward pass, shared by all its layers."""

    def __init__(
        self, feeds: Sequence[Feed], cache: SlotCache, windows: Sequence[int | None], in_tiles: bool = False
    ) -> None:
        """`in_tiles` is how an accelerator always attends, whose libraries plan again for every new shape."""
        self.cache, self.windows, self._in_tiles = cache, windows, in_tiles
        self.calls = 0
        counts = np.array([len(feed.tokens) for feed in feeds])
        past = np.array([len(feed.lane.tokens) for feed in feeds])
        lengths = past + counts
        self.spans = np.stack((counts.cumsum() - counts, counts, past, lengths.cumsum() - lengths), 1)
        self.table = np.concatenate([feed.lane.slots[:length] for feed, length in zip(feeds, lengths.tolist())])
        self.written = self.table[
            np.arange(counts.sum()) + np.repeat(self.spans[:, 3] + past - self.spans[:, 0], counts)
        ]
        self.longest = int(lengths.max())
        self._blocks: dict[torch.device, tuple[Tensor, list[_Block], Tensor]] = {}

    def next_layer(self, like: Tensor, heads: int, key_width: int, value_width: int) -> tuple[Tensor, Tensor]:
        self.calls += 1
        return self.cache.layer(self.calls - 1, like, heads, key_width, value_width)

    def window_of(self, module: nn.Module) -> int | None:
        return window_of(module, self.windows, self.calls)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
        """Cache the new keys and values, then attend. All are [tokens, heads, width]."""
        width = values.shape[-1]
        on_kernel = arrays.serves(queries) and not (torch.is_grad_enabled() or self._in_tiles)
        if (
            queries.is_cpu and not self._in_tiles
        ):  # the kernel needs whole vectors, and a recorded pass shares its cache
            queries, keys, values = (arrays.padded(part.to(values.dtype)) for part in (queries, keys, values))
        cached = self.next_layer(values, keys.shape[1], keys.shape[2], values.shape[2])
        written = torch.from_numpy(self.written) if on_kernel else self._on(queries.device)[0]
        for store, new in zip(cached, (keys, values)):
            store.index_copy_(1, written, new.transpose(0, 1).to(store.dtype))
        if on_kernel:
            return arrays.tensor(
                self.attend_on_cpu(arrays.array(queries), arrays.array(cached[0]), arrays.array(cached[1]), options)
            )[..., :width]
        _, blocks, order = self._on(queries.device)
        mixed = [
            # Scores over a long past are large, so a recorded pass computes them again on its way back.
            checkpoint(_attend_block, block, queries, *cached, options, use_reentrant=False)
            if torch.is_grad_enabled() and block.slots.shape[1] - block.tokens.shape[1] > _LONG
            else _attend_block(block, queries, *cached, options)
            for block in blocks
        ]
        return torch.cat(mixed).index_select(0, order)[..., :width]

    def attend_on_cpu(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, options: Options) -> np.ndarray:
        from deburr.engine.cpu.attention import attend

        out = np.empty((*queries.shape[:2], values.shape[2]), queries.dtype)
        sinks = options.sinks
        attend(
            *(out, queries, keys, values),
            self.spans,
            self.table,
            np.full(queries.shape[1], _NO_SINK, np.float32) if sinks is None else sinks.float().numpy(),
            float(options.scale),
            float(options.softcap or 0),
            options.window or _NO_WINDOW,
            self.longest,
            torch.get_num_threads(),
        )
        return out

    def _on(self, device: torch.device) -> tuple[Tensor, list[_Block], Tensor]:
        """The written slots, the blocks, and the order that puts their outputs back in place."""
        if device not in self._blocks:
            blocks, covered = [], []
            for spans, tokens, length in (_tiles if self._in_tiles or device.type != "cpu" else _alike)(self.spans):
                start, count, past, offset = spans.T[:, :, None]
                new = np.minimum(np.arange(tokens), count - 1).clip(0)
                slots = self.table[offset + np.minimum(np.arange(length), past + count - 1).clip(0)]
                real = np.flatnonzero(np.arange(tokens) < count)
                covered.append((start + new).ravel()[real])
                blocks.append(_Block(*(index_on(part, device) for part in (start + new, past + new, slots, real))))
            order = np.concatenate(covered).argsort()
            self._blocks[device] = index_on(self.written, device), blocks, index_on(order, device)
        return self._blocks[device]


def _alike(spans: np.ndarray) -> Iterator[Rectangle]:
    """With as little padding as can be."""
    alike: dict[Hashable, list[np.ndarray]] = defaultdict(list)
    for number, span in enumerate(spans):
        alone = torch.is_grad_enabled() and span[2] > _LONG
        alike[(number, alone) if alone else int(span[1] - 1).bit_length() // 2].append(span)
    for some in map(np.array, alike.values()):
        yield some, some[:, 1].max(), (some[:, 1] + some[:, 2]).max()


def _tiles(spans: np.ndarray) -> Iterator[Rectangle]:
    """In two shapes for each bucket of lengths."""
    by_length: dict[int, list[tuple[int, ...]]] = defaultdict(list)
    for start, count, past, offset in spans.tolist():
        length = length_bucket(past + count)
        size = length // _TILES_IN_A_ROW
        by_length[length] += [(start + at, min(size, count - at), past + at, offset) for at in range(0, count, size)]
    for length, tiles in by_length.items():
        many = min(_MANY_TILES, max(_MOST_GATHERED // length, 1))
        for first in range(0, len(tiles), many):
            some = tiles[first : first + many]
            padding = (many if len(some) > _FEW_TILES else min(many, _FEW_TILES)) - len(some)
            yield np.array(some + [(0, 0, 0, 0)] * padding), length // _TILES_IN_A_ROW, length


def window_of(module: nn.Module, windows: Sequence[int | None], calls: int) -> int | None:
    index = getattr(module, "layer_idx", None)
    index = calls if index is None else index
    return windows[index] if index < len(windows) else None


def _attend_block(block: _Block, queries: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
    (rows, new), key_heads, length = block.tokens.shape, len(keys), block.slots.shape[1]
    group = queries.shape[1] // key_heads
    # A key head's query heads become more rows, so that keys are read once: [rows, key heads, group * new, width]
    folded = queries.index_select(0, block.tokens.flatten()).view(rows, new, key_heads, group, -1)
    folded = folded.permute(0, 2, 3, 1, 4).flatten(2, 3).to(keys.dtype)
    keys, values = (
        part.index_select(1, block.slots.flatten()).view(key_heads, rows, length, -1).transpose(0, 1)
        for part in (keys, values)
    )
    age = block.positions.repeat(1, group)[:, None, :, None] - torch.arange(length, device=keys.device)
    mixed = mix(folded, keys, values, mask_by(age, options.window, keys.dtype), options, new)
    mixed = mixed.unflatten(2, (group, new)).permute(0, 3, 1, 2, 4).reshape(rows * new, key_heads * group, -1)
    return mixed.index_select(0, block.real)


def mask_by(age: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """To be added to the scores. `age` is how many positions a key lies before its query."""
    hidden = (age < 0) | (age >= window) if window else age < 0
    return torch.zeros_like(age, dtype=dtype).masked_fill_(hidden, -torch.inf)


def mix(folded: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: Options, new: int) -> Tensor:
    """Attention itself, for queries of [rows, key heads, group * new, width]."""
    if options.softcap is None and options.sinks is None and not (keys.is_cpu and torch.is_grad_enabled()):
        folded = folded if folded.dtype == keys.dtype else folded.to(keys.dtype)
        return nn.functional.scaled_dot_product_attention(folded, keys, values, mask, scale=options.scale)
    scores = folded.float() @ keys.float().mT * options.scale
    if options.softcap is not None:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    scores = scores + mask.float()
    if options.sinks is not None:
        sinks = options.sinks.float()[:, None].expand(-1, new).reshape(1, keys.shape[1], -1, 1)
        scores = torch.cat((scores, sinks.expand(len(scores), -1, -1, -1)), -1)
    return (scores.softmax(-1)[..., : keys.shape[2]] @ values.float()).to(values.dtype)


current_pass: ContextVar[Pass] = ContextVar("current_pass")


def options_of(
    query: Tensor,
    key: Tensor,
    window: int | None,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **extras: Any,
) -> Options:
    """From the arguments of a model's attention call."""
    # No mask function is registered under our name, so any mask here is one the model made for a reason of its own.
    unknown = [name for name, extra in extras.items() if torch.is_tensor(extra) and name not in _POSITION_ARGUMENTS]
    if attention_mask is not None or unknown or key.shape[2] != query.shape[2]:
        raise Unsupported(f"its attention takes {', '.join(unknown) or 'a mask or keys of its own'}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return Options(scale, window or extras.get("sliding_window"), softcap, s_aux)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    """All three are [batch, heads, tokens, width]."""
    step = current_pass.get()
    options = options_of(query, key, step.window_of(module), attention_mask, **given)
    queries, keys, values = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    return step.attend(queries, keys, values, options).unflatten(0, (len(query), -1)).contiguous(), None


AttentionInterface.register(NAME, _attention)
