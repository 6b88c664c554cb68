"""For accelerators: prompts are read packed, and replies decoded in a few fixed shapes with no wait for the host."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from deburr.engine import attention
from deburr.engine.decode import DecodeStep
from deburr.engine.overrides import overridden
from deburr.engine.recognition import same_code
from deburr.engine.rows import RowCache, Rows, row_bucket
from deburr.engine.runners import Traits
from deburr.engine.runners.calls import ModelCall
from deburr.engine.runners.packed import PackedRunner
from deburr.engine.slots import SlotCache, index_on
from deburr.engine.step import Feed, Lane

_STEPS_KEPT = 48


class StaticRunner(PackedRunner):
    name = "static"
    traits = Traits(packs=True, shares_keys=True, static=True)

    def __init__(self, call: ModelCall) -> None:
        super().__init__(call)
        norms = (module for module in call.model.modules() if same_code(type(module), LlamaRMSNorm))
        self._norms = [(module, "forward", _in_one_kernel(module)) for module in norms]
        self._hooks: tuple[Any, ...] = ()
        self.release()

    def release(self) -> None:
        """Lets go of the cache, and of the steps that read it."""
        self._rows = RowCache(0)
        self._pool: Any = None  # of memory, which all graphs share
        self._steps: dict[Hashable, DecodeStep] = {}

    @contextmanager
    def session(self, capacity: int, gradients: bool = False, rows: Rows | None = None) -> Iterator[None]:
        try:
            with super().session(capacity if rows is None else 0, gradients), overridden(self._norms):
                if rows is not None:
                    self._start(RowCache.shape_for(rows))
                yield
        except RuntimeError, MemoryError:
            self.release()  # the next try is smaller, and needs the room
            raise

    def _start(self, shape: Rows) -> None:
        if shape.count * shape.length > self._rows.capacity:
            self.release()
            self._rows = RowCache(shape.count * shape.length)
        self._rows.start(shape)
        self._slots: SlotCache = self._rows
        modules = self.call.model.modules()
        self._hooks = tuple(
            hook for m in modules for hook in (*m._forward_pre_hooks.values(), *m._forward_hooks.values())
        )

    def open(self, prompt_length: int, room: int = 0, parent: Lane | None = None, shared: int = 0) -> Lane:
        if self._slots is not self._rows:
            return super().open(prompt_length, room, parent, shared)
        lane = Lane(prompt_length, parent.tokens[:shared] if parent else [])
        self._rows.admit(lane, (parent or lane).slots[:shared])
        return lane

    def close(self, lane: Lane) -> None:
        return self._rows.dismiss(lane) if self._slots is self._rows else super().close(lane)

    def forward(self, feeds: Sequence[Feed], residuals: bool = False) -> Tensor:
        """A feed may use keys that an earlier one writes, so only the first ones can be decoded apart."""
        in_rows = self._slots is self._rows and not residuals
        first = list(takewhile(lambda one: in_rows and one.lane.tokens and len(one.tokens) == one.keep == 1, feeds))
        outputs = []
        if first:
            step, rows = self.step_for(first)
            with step.prepared():
                outputs.append(step().index_select(0, index_on(rows, self.call.device)))
            for feed in first:
                feed.lane.tokens += feed.tokens
        outputs += [super().forward(feeds[len(first) :], residuals)] if len(first) < len(feeds) else []
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def run_on(self, feeds: Sequence[Feed], keys: np.ndarray, draw: Callable[[Tensor, Tensor], Tensor]) -> np.ndarray:
        """A step for each of the noise `keys` [steps, feeds], then one wait. Returns the draws: [steps, 2, feeds]."""
        step, rows = self.step_for(feeds)
        by_row = np.zeros((len(keys), len(step.tokens)), np.int64)
        by_row[:, rows], drawn = keys, []
        with step.prepared():
            for noise in index_on(by_row, self.call.device):
                drawn.append(draw(step(), noise))
                step.advance(drawn[-1][0])
        found = torch.stack(drawn).cpu().numpy()[..., rows]
        for feed, tokens in zip(feeds, found[:-1, 0].T.astype(np.int64).tolist()):
            feed.lane.tokens += [*feed.tokens, *tokens]
        return found

    def step_for(self, feeds: Sequence[Feed]) -> tuple[DecodeStep, np.ndarray]:
        """The step, loaded with these feeds' tokens, and the row of each."""
        cache, lanes = self._rows, [feed.lane for feed in feeds]
        cache.settle(lanes)
        rows = np.array([cache.row_of[lane] for lane in lanes])
        count, length = row_bucket(int(rows.max()) + 1), cache.shape.length
        inputs = np.zeros((5, count), np.int64)
        inputs[2] = length - 1
        inputs[:, rows] = np.array([(f.tokens[0], *[len(f.lane.tokens)] * 2, 1, f.lane.variant) for f in feeds]).T
        # A graph replays the hooks that it was captured with, so those must keep their values in fixed buffers.
        captures = self.call.device.type == "cuda" and all(getattr(hook, "in_buffers", False) for hook in self._hooks)
        name = count, length, self._hooks if captures else None
        known = self._steps.pop(name, None)
        step = known or DecodeStep(self.call, cache.in_rows(count), self._windows)
        step.inputs.copy_(torch.from_numpy(inputs))
        if captures and known is None:
            self._pool = self._pool or torch.cuda.graph_pool_handle()
            with step.prepared():
                step.capture(self._pool)
        self._steps = dict([*self._steps.items(), (name, step)][-_STEPS_KEPT:])
        return step, rows

    def _pass(self, feeds: Sequence[Feed]) -> attention.Pass:
        variants = np.repeat([feed.lane.variant for feed in feeds], [len(feed.tokens) for feed in feeds])
        self.call.variants = index_on(variants, self.call.device)
        return attention.Pass(feeds, self._slots, self._windows, in_tiles=True)


def _in_one_kernel(norm: Any) -> Callable[[Tensor], Tensor]:
    return lambda hidden_states: nn.functional.rms_norm(
        hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon
    )
