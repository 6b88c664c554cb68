"""Three ways to run the model's own modules over a set of feeds. None of them ever pads a sequence."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from deburr.engine import attention, states
from deburr.engine.cpu import products, simd
from deburr.engine.cpu.invariance import RowInvariance
from deburr.engine.fusions import Fusions
from deburr.engine.memo import LayerMemo
from deburr.engine.overrides import overridden
from deburr.engine.rotary import RotaryScaling
from deburr.engine.slots import SlotCache, index_on
from deburr.engine.step import Feed, Lane, Unsupported
from deburr.model.layers import decoder_layers, first_tensor

WHOLE = 1 << 30  # as a piece size: prompts are never cut
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class GeneralBackend:
    """Any model, through its own cache and attention. Only sequences of equal length share a pass."""

    name = "general"
    packs = False
    caches = True
    # Recurrent layers round differently at each cut, so prompts are cut at fixed places whatever the chunk size.
    piece: int | None = 256

    def __init__(self, model: Any, fuse: bool = False) -> None:
        self.model = model
        self.layers = decoder_layers(model)
        self.rotary = RotaryScaling(model)
        self.memo = LayerMemo(self.layers if self.packs and self.rotary.threshold is None else [])
        self.device = _input_device(model)
        self.on_onednn = self.device.type == "cpu" and products.available(model.dtype)
        self.fusions = Fusions(model) if fuse else None
        self.slots, self._slot_bytes = SlotCache(0), 0
        self._covered = self.fusions is not None and all(map(self.fusions.covers, self.layers))
        self._arguments = set(inspect.signature(model.forward).parameters)
        self._configs = list({id(part.config): part.config for part in model.modules() if _has_config(part)}.values())

    @contextmanager
    def session(self, capacity: int, gradients: bool = False) -> Iterator[None]:
        """Lanes live inside a session, and hold at most `capacity` tokens together."""
        forwards = dict(self.rotary.forwards)
        if self.fusions is not None and not gradients:
            forwards |= self.fusions.forwards
        changes: list[tuple[Any, str, Any]] = [(module, "forward", forward) for module, forward in forwards.items()]
        changes += [(config, *setting) for config in self._configs for setting in self._settings().items()]
        self.slots = SlotCache(capacity, 0 if gradients or self.device.type != "cpu" else self._slot_bytes)
        self.memo.start_session()
        simd.follow_torch_threads()
        try:
            with overridden(changes), torch.set_grad_enabled(gradients):
                yield
            self._slot_bytes = self._slot_bytes or self.slots.bytes_per_token()
        finally:
            self.slots = SlotCache(0)

    def open(self, prompt_length: int, room: int = 0, parent: Lane | None = None, shared: int = 0) -> Lane:
        """A lane with room for that many tokens, which starts with the parent's first `shared` ones."""
        return Lane(prompt_length) if parent is None else Lane(prompt_length, parent.tokens[:], state=parent.state)

    def close(self, lane: Lane) -> None:
        lane.state = None

    def forward(self, feeds: Sequence[Feed], residuals: bool = False) -> Tensor:
        """For every kept token in order: its logits, or the residual stream after each layer."""
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, feed in enumerate(feeds):
            groups[self._group_of(feed)].append(index)
        outputs = [self._run([feeds[index] for index in group], residuals) for group in groups.values()]
        for feed in feeds:
            feed.lane.tokens += feed.tokens
        if len(outputs) == 1:
            return outputs[0]
        pieces: dict[int, Tensor] = {}
        for group, output in zip(groups.values(), outputs):
            pieces.update(zip(group, output.split([feeds[index].keep for index in group])))
        return torch.cat([pieces[index] for index in range(len(feeds))])

    def _settings(self) -> dict[str, str]:
        # The eager loop over experts is made of plain products, which RowInvariance can reach.
        return {"_experts_implementation_internal": "eager"} if self.on_onednn else {}

    def _group_of(self, feed: Feed) -> Hashable:
        return len(feed.lane.tokens), len(feed.tokens)

    def _run(self, feeds: Sequence[Feed], residuals: bool) -> Tensor:
        rows = [feed.lane.state for feed in feeds if feed.lane.state is not None]
        cache = states.regroup(rows) if rows else self._new_cache()
        output, cache = self._call(feeds, len(feeds), cache, residuals)
        for row, feed in enumerate(feeds):
            feed.lane.state = cache, row
        return output

    def _new_cache(self) -> Any:
        return None

    def _call(self, feeds: Sequence[Feed], rows: int, cache: Any, residuals: bool) -> tuple[Tensor, Any]:
        counts = np.array([len(feed.tokens) for feed in feeds])
        left = np.repeat(counts.cumsum(), counts) - np.arange(counts.sum())  # tokens to the end of the feed
        positions = np.repeat([len(feed.lane.tokens) for feed in feeds] + counts, counts) - left
        prompt_lengths = np.repeat([feed.lane.prompt_length for feed in feeds], counts)
        self.rotary.lengths = np.maximum(prompt_lengths, positions + 1).reshape(rows, -1)
        kept = index_on(np.flatnonzero(left <= np.repeat([feed.keep for feed in feeds], counts)), self.device)
        tokens = np.array([token for feed in feeds for token in feed.tokens])
        inputs = {
            "input_ids": index_on(tokens, self.device).view(rows, -1),
            "use_cache": self.caches and not torch.is_grad_enabled(),
        }
        if "position_ids" in self._arguments:
            inputs["position_ids"] = index_on(positions, self.device).view(rows, -1)
        if cache is not None and not torch.is_grad_enabled():
            inputs[next((name for name in _CACHE_NAMES if name in self._arguments), "cache")] = cache

        def pick(hidden: Tensor) -> Tensor:
            return hidden.flatten(0, -2).index_select(0, kept.to(hidden.device))

        def head_input(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            # The head is the largest product, so it sees only the kept tokens, and one if none is wanted.
            return pick(args[0])[None] if len(kept) and not residuals else args[0][:1, :1]

        streams: list[Tensor] = []
        with ExitStack() as stack:
            stack.enter_context(self.model.get_output_embeddings().register_forward_pre_hook(head_input))
            for layer in self.layers if residuals else ():
                record: Callable[..., None] = lambda _, __, out: streams.append(pick(first_tensor(out)).cpu())  # noqa: E731
                stack.enter_context(layer.register_forward_hook(record))
            invariant = self.on_onednn and not self._covered and not torch.is_grad_enabled()
            with RowInvariance() if invariant else nullcontext():
                result = self.model(**inputs)
        output = torch.stack(streams, 1) if residuals else result.logits[0, : len(kept)]
        return output, next((value for name, value in result.items() if name in _CACHE_NAMES), cache)


class CachelessBackend(GeneralBackend):
    """The last resort, for a model whose state is not in a cache: every pass reads its sequences from the start."""

    caches = False
    piece = WHOLE

    def _run(self, feeds: Sequence[Feed], residuals: bool) -> Tensor:
        whole = [Feed(Lane(feed.lane.prompt_length), feed.lane.tokens + feed.tokens, feed.keep) for feed in feeds]
        return self._call(whole, len(feeds), None, residuals)[0]


class HybridBackend(GeneralBackend):
    """Recurrent layers keep their own state, and attention uses the slot cache, so all lengths decode together."""

    name = "hybrid"

    def __init__(self, model: Any, fuse: bool = False) -> None:
        super().__init__(model, fuse)
        layers = DynamicCache(config=model.config).layers
        self._windows = [getattr(layer, "sliding_window", None) for layer in layers]

    def open(self, prompt_length: int, room: int = 0, parent: Lane | None = None, shared: int = 0) -> Lane:
        lane = super().open(prompt_length, room, parent, shared)
        if parent is not None:
            lane.tokens, lane.slots = parent.tokens[:shared], self.slots.share(parent.slots[:shared])
        self._reserve(lane, room)
        return lane

    def close(self, lane: Lane) -> None:
        super().close(lane)
        self.slots.release(lane.slots)

    def _reserve(self, lane: Lane, length: int) -> None:
        if length > len(lane.slots):
            lane.slots = np.concatenate((lane.slots, self.slots.take(length - len(lane.slots))))

    def _settings(self) -> dict[str, str]:
        return super()._settings() | {"_attn_implementation_internal": attention.NAME}

    def _group_of(self, feed: Feed) -> Hashable:
        return bool(feed.lane.tokens), len(feed.tokens)

    def _new_cache(self) -> Any:
        return _CacheWithoutKeys(config=self.model.config)

    def _call(self, feeds: Sequence[Feed], rows: int, cache: Any, residuals: bool) -> tuple[Tensor, Any]:
        for feed in feeds:
            self._reserve(feed.lane, len(feed.lane.tokens) + len(feed.tokens))
        step = attention.Pass(feeds, self.slots, self._windows)
        token = attention.current_pass.set(step)
        try:
            with self.memo.around(step, feeds):
                result = super()._call(feeds, rows, cache, residuals)
        finally:
            attention.current_pass.reset(token)
        if not step.calls and self.packs:
            raise Unsupported("its attention cannot be replaced")
        return result


class TunedBackend(HybridBackend):
    """Attention-only models: every feed is packed into one row, and lanes can share a prefix or step back."""

    name = "tuned"
    packs = True
    piece = None

    def __init__(self, model: Any, fuse: bool = False) -> None:
        super().__init__(model, fuse)
        self._no_cache = self._new_cache()

    def _group_of(self, feed: Feed) -> Hashable:
        return None

    def _run(self, feeds: Sequence[Feed], residuals: bool) -> Tensor:
        return self._call(feeds, 1, self._no_cache, residuals)[0]


class _CacheWithoutKeys(DynamicCache):
    """Leaves keys and values to the attention call."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if attention.current_pass.get().calls:
            raise Unsupported("its layers read positions from the cache")
        return 0


def _has_config(module: nn.Module) -> bool:
    return hasattr(getattr(module, "config", None), "_attn_implementation")


def _input_device(model: Any) -> torch.device:
    """Where inputs go: the embedding's device, or with offloading the device that computes for it."""
    embedding = model.get_input_embeddings()
    hook_device = getattr(getattr(embedding, "_hf_hook", None), "execution_device", None)
    return embedding.weight.device if hook_device is None else torch.device(hook_device)
