"""Edits in buffers that stay in place, for a decode step that was captured once. Each row of a batch has its own."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from deburr.edit.projection import Edit, Projection
from deburr.engine.runners.calls import ModelCall
from deburr.model.writers import OutputHook, Writer

_kept: WeakKeyDictionary[ModelCall, dict[Any, _Buffers]] = WeakKeyDictionary()


@contextmanager
def buffered(call: ModelCall, edits: Sequence[Edit], writers: Sequence[Writer]) -> Iterator[None]:
    """While this is open, a sequence of variant n meets the n-th edit. A new edit of the same form is only a copy."""
    with ExitStack() as stack:
        for writer in writers:
            own = [edit.projections.get(writer.name) for edit in edits]
            if given := [one for one in own if one is not None]:
                form = len(own), max(len(one.basis) for one in given), any(one.scale is not None for one in given)
                known = _kept.setdefault(call, {})
                if (writer.name, form) not in known:
                    known[writer.name, form] = _Buffers(writer, call.device, *form)
                stack.enter_context(known[writer.name, form].loaded(call, own))
                stack.enter_context(writer.module.register_forward_hook(known[writer.name, form]))
        yield


class _Buffers(OutputHook):
    """All the edits' directions side by side. A row has a strength only along those of its own."""

    in_buffers = True

    def __init__(self, writer: Writer, device: torch.device, edits: int, rank: int, scaled: bool) -> None:
        self._basis = torch.zeros(edits * rank, writer.width, device=device)
        self._strengths = torch.zeros(edits, edits * rank, device=device)
        self._scales = torch.ones(edits, writer.width, device=device) if scaled else None
        self._bias = None if writer.bias is None else writer.bias.to(device)
        self._call: ModelCall | None = None

    @contextmanager
    def loaded(self, call: ModelCall, projections: Sequence[Projection | None]) -> Iterator[None]:
        basis, strengths = (torch.zeros(part.shape) for part in (self._basis, self._strengths))
        scales, rank = torch.ones(len(projections), basis.shape[1]), len(basis) // len(projections)
        for number, one in enumerate(projections):
            if one is not None:
                own = slice(number * rank, number * rank + len(one.basis))
                basis[own], strengths[number, own] = one.basis.detach(), one.strengths
                scales[number] = 1 if one.scale is None else one.scale
        for buffer, values in ((self._basis, basis), (self._strengths, strengths), (self._scales, scales)):
            if buffer is not None:
                buffer.copy_(values)
        self._call = call
        try:
            yield
        finally:
            self._call = None  # or the model could never be freed

    def edited(self, output: Tensor) -> Tensor:
        strengths, scales = self._strengths, self._scales
        if len(strengths) > 1:
            assert self._call is not None
            rows = self._call.variants.view(output.shape[:-1])
            strengths, scales = strengths[rows], None if scales is None else scales[rows]
        return Projection(self._basis, strengths, scales).on_output(output, self._bias)
