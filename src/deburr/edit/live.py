"""An edit applied to a loaded model's outputs, with its weights left alone."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deburr.decoding import Decoding
from deburr.edit.buffers import buffered
from deburr.edit.projection import NO_EDIT, Edit, Projection
from deburr.engine import Engine, Reply
from deburr.engine.cpu import arrays
from deburr.model.writers import OutputHook, Writer


@contextmanager
def applied(edit: Edit, writers: Sequence[Writer]) -> Iterator[None]:
    """While this is open, the model behaves as if the edit were in its weights."""
    with ExitStack() as stack:
        for writer in writers:
            if writer.name in edit.projections:
                hook = _LiveProjection(edit.projections[writer.name], writer.bias)
                stack.enter_context(writer.module.register_forward_hook(hook))
        yield


@dataclass(frozen=True)
class Subject:
    """A model to be measured: an engine, with an edit applied live or with none."""

    engine: Engine
    edit: Edit = NO_EDIT
    writers: Sequence[Writer] = ()

    def generate(self, prompts: Sequence[list[int]], tokens: int, decoding: Decoding, **options: Any) -> list[Reply]:
        with self._applied():
            return self.engine.generate(prompts, tokens, **vars(decoding), **options)

    def read(self, *args: Any, repeated: bool = False, **kwargs: Any) -> list[Any]:
        """`repeated` says that other edits will read the same sequences, so the unedited layers are worth keeping."""
        layers = [writer.layer for writer in self.writers if writer.name in self.edit.projections]
        kwargs.setdefault("unchanged_layers", min(layers, default=0) if repeated else 0)
        with self._applied():
            return self.engine.read(*args, **kwargs)

    def _applied(self) -> AbstractContextManager[None]:
        runner = self.engine.runner
        return (
            buffered(runner.call, [self.edit], self.writers)
            if runner.traits.static
            else applied(self.edit, self.writers)
        )


def generate_each(
    subjects: Sequence[Subject],
    prompts: Sequence[list[list[int]]],
    samples: Sequence[list[int]],
    *args: Any,
    **options: Any,
) -> list[list[Reply]]:
    """Each subject's replies to its prompts. On the static runner, edits of one model share a batch."""
    engine, writers = subjects[0].engine, max((subject.writers for subject in subjects), key=len)
    by_token = all(".experts." not in writer.name for writer in writers)  # one expert sees only some of the rows
    if not (engine.runner.traits.static and by_token and all(subject.engine is engine for subject in subjects)):
        return [one.generate(own, *args, samples=n, **options) for one, own, n in zip(subjects, prompts, samples)]
    variants = [number for number, own in enumerate(prompts) for _ in own]
    with buffered(engine.runner.call, [subject.edit for subject in subjects], writers):
        together = Subject(engine).generate(
            [*chain(*prompts)], *args, samples=[*chain(*samples)], variants=variants, **options
        )
    return [
        [reply for reply, variant in zip(together, variants) if variant == number] for number in range(len(subjects))
    ]


class _LiveProjection(OutputHook):
    def __init__(self, projection: Projection, bias: Tensor | None) -> None:
        self._projection, self._bias = projection, bias
        self._kernel_arguments: tuple[Any, ...] | None = None

    def edited(self, output: Tensor) -> Tensor:
        if arrays.serves(output) and not torch.is_grad_enabled():
            from deburr.engine.cpu import rowwise

            rows = arrays.padded(output)
            rowwise.subtract_projection(arrays.array(rows).reshape(-1), *self._arguments())
            return rows if rows is output else rows[..., : output.shape[-1]]
        if self._projection.basis.device != output.device:  # copied once, not on every pass
            moved = {
                name: value.to(output.device)
                for name, value in vars(self._projection).items()
                if torch.is_tensor(value)
            }
            self._projection = replace(self._projection, **moved)
        self._bias = None if self._bias is None else self._bias.to(output.device)
        return self._projection.on_output(output, self._bias)

    def _arguments(self) -> tuple[Any, ...]:
        if self._kernel_arguments is None:
            basis, scale = self._projection.basis, self._projection.scale
            scale = torch.ones(basis.shape[1]) if scale is None else scale
            bias = torch.zeros(basis.shape[1]) if self._bias is None else self._bias
            parts: list[np.ndarray] = [arrays.padded(part.detach()).numpy() for part in (basis, scale, bias)]
            self._kernel_arguments = parts[0], self._projection.strengths.contiguous().numpy(), *parts[1:]
        return self._kernel_arguments
