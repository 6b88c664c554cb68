"""One call of the model's forward on some feeds: what every runner has in common."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from deburr.engine.memo import LayerMemo
from deburr.engine.overrides import overridden
from deburr.engine.rotary import RotaryScaling
from deburr.engine.slots import index_on
from deburr.engine.step import Feed
from deburr.model.layers import decoder_layers, first_tensor
from deburr.model.loading import suppressed_tokens

if TYPE_CHECKING:
    from deburr.engine.cpu.fusions import Fusions

_WORTH_PACKING = 6  # passes: packing and unpacking cost about as much as it saves in five
_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn")
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def on_onednn(model: Any) -> bool:
    if _input_device(model).type != "cpu":
        return False
    from deburr.engine.cpu import products

    return products.available(model.dtype)


class ModelCall:
    def __init__(self, model: Any, fuse: bool = False, invariant: bool = True) -> None:
        self.model, self.device, self.layers = model, _input_device(model), decoder_layers(model)
        self.suppressed = torch.tensor(tokens, device=self.device) if (tokens := suppressed_tokens(model)) else None
        self.rotary = RotaryScaling(model)
        self.memo = LayerMemo(self.layers if self.rotary.threshold is None else [])
        self.fusions: Fusions | None = None
        if fuse:
            from deburr.engine.cpu import fusions

            self.fusions = fusions.Fusions(model)
        self.may_pack = False
        self.variants = torch.empty(0)  # of the tokens in the static runner's pass
        self._on_onednn = invariant and on_onednn(model)
        self._invariance: Callable[[], AbstractContextManager[Any]] = nullcontext
        if self._on_onednn and not (self.fusions and all(map(self.fusions.covers, self.layers))):
            from deburr.engine.cpu.invariance import RowInvariance

            self._invariance = RowInvariance
        self._arguments = set(inspect.signature(model.forward).parameters)
        self.configs = list({id(part.config): part.config for part in model.modules() if _has_config(part)}.values())
        # The eager loop over experts is made of plain products, which RowInvariance can reach.
        self._experts = [(one, "_experts_implementation_internal", "eager") for one in self.configs if self._on_onednn]

    @contextmanager
    def prepared(self, attention: str | None = None) -> Iterator[None]:
        """The model with our forwards in place, and the named attention."""
        forwards = self.rotary.forwards | (self.fusions.forwards if self.fusions else {})
        changes: list[tuple[Any, str, Any]] = [(module, "forward", forward) for module, forward in forwards.items()]
        changes += [(config, "_attn_implementation_internal", attention) for config in self.configs if attention]
        if self.device.type == "cpu":
            from deburr.engine.cpu.simd import follow_torch_threads

            follow_torch_threads()
        with overridden([*changes, *self._experts]), torch.no_grad():
            yield

    def packed(self, passes: int = _WORTH_PACKING) -> AbstractContextManager[None]:
        """Inside a session: the weights in the order that is fastest for so many passes."""
        return self.fusions.packed() if self.fusions and self.may_pack and passes >= _WORTH_PACKING else nullcontext()

    def unfused(self) -> AbstractContextManager[None]:
        """The modules' own forwards again, which autograd can follow."""
        # Gradients begin at the first edit, so the layers below it can stay fused.
        below = takewhile(lambda layer: not any(part._forward_hooks for part in layer.modules()), self.layers)
        modules = (
            self.fusions.forwards.keys() - {part for one in below for part in one.modules()} if self.fusions else ()
        )
        return overridden([(module, "forward", MethodType(type(module).forward, module)) for module in modules])

    def recomputing(self) -> AbstractContextManager[None]:
        """A recorded pass keeps nothing from inside the MLPs, which is most of what it would keep."""

        def again(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with overridden(self._experts):  # as they were in the session, which has ended by then
                return forward(*args, **kwargs)

        blocks = [part for layer in self.layers for name, part in layer.named_children() if name in _MLP_NAMES]
        return overridden(
            [(part, "forward", partial(checkpoint, again, part.forward, use_reentrant=False)) for part in blocks]
        )

    def __call__(
        self, feeds: Sequence[Feed], rows: int, cache: Any, residuals: bool, use_cache: bool = True
    ) -> tuple[Tensor, Any]:
        """The kept outputs, and the model's cache. The feeds' tokens are laid out in `rows` equal rows."""
        counts = np.array([len(feed.tokens) for feed in feeds])
        left = np.repeat(counts.cumsum(), counts) - np.arange(counts.sum())  # tokens to the end of the feed
        positions = np.repeat([len(feed.lane.tokens) for feed in feeds] + counts, counts) - left
        prompt_lengths = np.repeat([feed.lane.prompt_length for feed in feeds], counts)
        self.rotary.lengths = np.maximum(prompt_lengths, positions + 1).reshape(rows, -1)
        kept = index_on(np.flatnonzero(left <= np.repeat([feed.keep for feed in feeds], counts)), self.device)
        tokens = np.array([token for feed in feeds for token in feed.tokens])
        recording = torch.is_grad_enabled()
        inputs = {"input_ids": index_on(tokens, self.device).view(rows, -1), "use_cache": use_cache and not recording}
        if "position_ids" in self._arguments:
            inputs["position_ids"] = index_on(positions, self.device).view(rows, -1)
        if cache is not None and not recording:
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
            with nullcontext() if recording else self._invariance():
                result = self.model(**inputs)
        output = torch.stack(streams, 1) if residuals else result.logits[0, : len(kept)]
        return output, next((value for name, value in result.items() if name in _CACHE_NAMES), cache)


def in_groups(
    feeds: Sequence[Feed], group_of: Callable[[Feed], Hashable], run: Callable[[list[Feed]], Tensor]
) -> Tensor:
    """Runs the feeds that can share a pass together, and moves their lanes on. Outputs are in the feeds' order."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, feed in enumerate(feeds):
        groups[group_of(feed)].append(index)
    outputs = [run([feeds[index] for index in group]) for group in groups.values()]
    for feed in feeds:
        feed.lane.tokens += feed.tokens
    if len(outputs) == 1:
        return outputs[0]
    pieces: dict[int, Tensor] = {}
    for group, output in zip(groups.values(), outputs):
        pieces.update(zip(group, output.split([feeds[index].keep for index in group])))
    return torch.cat([pieces[index] for index in range(len(feeds))])


def _has_config(module: nn.Module) -> bool:
    return hasattr(getattr(module, "config", None), "_attn_implementation")


def _input_device(model: Any) -> torch.device:
    """Where inputs go: the embedding's device, or with offloading the device that computes for it."""
    embedding = model.get_input_embeddings()
    hook_device = getattr(getattr(embedding, "_hf_hook", None), "execution_device", None)
    return embedding.weight.device if hook_device is None else torch.device(hook_device)
