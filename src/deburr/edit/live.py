"""An edit applied to a loaded model's outputs, with its weights left alone."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deburr.decoding import Decoding
from deburr.edit.projection import NO_EDIT, Edit, Projection
from deburr.engine import Engine, Reply
from deburr.engine.cpu import arrays
from deburr.model.writers import Writer


@contextmanager
def applied(edit: Edit, writers: Sequence[Writer]) -> Iterator[None]:
    """While this is open, the model behaves as if the edit were in its weights."""
    with ExitStack() as stack:
        for writer in writers:
            if writer.name in edit.projections:
                hook = partial(_edit_output, _LiveProjection(edit.projections[writer.name], writer.bias))
                stack.enter_context(writer.module.register_forward_hook(hook))
        yield


@dataclass(frozen=True)
class Subject:
    """A model to be measured: an engine, with an edit applied live or with none."""

    engine: Engine
    edit: Edit = NO_EDIT
    writers: Sequence[Writer] = ()

    def generate(self, prompts: Sequence[list[int]], tokens: int, decoding: Decoding, **options: Any) -> list[Reply]:
        with applied(self.edit, self.writers):
            return self.engine.generate(prompts, tokens, **vars(decoding), **options)

    def read(self, *args: Any, repeated: bool = False, **kwargs: Any) -> list[Any]:
        """`repeated` says that other edits will read the same sequences, so the unedited layers are worth keeping."""
        layers = [writer.layer for writer in self.writers if writer.name in self.edit.projections]
        with applied(self.edit, self.writers):
            return self.engine.read(*args, unchanged_layers=min(layers, default=0) if repeated else 0, **kwargs)


def _edit_output(project: "_LiveProjection", module: Any, args: Any, output: Any) -> Any:
    return project(output) if isinstance(output, Tensor) else (project(output[0]), *output[1:])


class _LiveProjection:
    def __init__(self, projection: Projection, bias: Tensor | None) -> None:
        self._projection, self._bias = projection, bias
        self._kernel_arguments: tuple[Any, ...] | None = None

    def __call__(self, output: Tensor) -> Tensor:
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
        if self._bias is None:
            return self._projection.apply(output).to(output.dtype)
        self._bias = self._bias.to(output.device)
        return (self._projection.apply(output - self._bias) + self._bias).to(output.dtype)

    def _arguments(self) -> tuple[Any, ...]:
        if self._kernel_arguments is None:
            basis, scale = self._projection.basis, self._projection.scale
            scale = torch.ones(basis.shape[1]) if scale is None else scale
            bias = torch.zeros(basis.shape[1]) if self._bias is None else self._bias
            parts: list[np.ndarray] = [arrays.padded(part.detach()).numpy() for part in (basis, scale, bias)]
            self._kernel_arguments = parts[0], self._projection.strengths.contiguous().numpy(), *parts[1:]
        return self._kernel_arguments
