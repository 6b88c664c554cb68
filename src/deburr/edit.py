"""The edit: one projection per writer, applied live to its output or folded into its weights.

Replacing a weight W by (I - s VᵀV) W is the same as replacing the output y by y - s VᵀV y, so a search never
touches weights. Both forms go through `Projection.apply`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deburr.engine import Engine, Reply
from deburr.engine.cpu import arrays, rowwise
from deburr.model.writers import Writer

_COLUMNS_AT_ONCE = 512
_ROUNDING_PASSES = 3


@dataclass(frozen=True)
class Projection:
    basis: Tensor  # [rank, hidden], orthonormal rows
    strength: float | Tensor  # 1 removes the directions, more reverses them
    scale: Tensor | None = None  # [hidden]: restores the norms of the weight's rows

    def apply(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Edit vectors that lie along the last axis."""
        values, basis = values.to(dtype), self.basis.to(values.device, dtype)
        strength = self.strength.to(values.device) if isinstance(self.strength, Tensor) else self.strength
        edited = values - (values @ basis.T * strength) @ basis
        return edited if self.scale is None else edited * self.scale.to(values.device)

    def fold(self, weight: Tensor, axis: int) -> Tensor:
        """The edited weight, in its own dtype. `axis` runs along the residual stream."""
        moved = weight.movedim(axis, -1)
        columns = moved.reshape(-1, moved.shape[-1]).split(_COLUMNS_AT_ONCE)
        edited = torch.cat([self._round(self.apply(part, torch.float64), weight.dtype) for part in columns])
        return edited.view(moved.shape).movedim(-1, axis).contiguous()

    def _round(self, exact: Tensor, dtype: torch.dtype) -> Tensor:
        """Plain rounding loses any change under half a step, which in 16 bits is much of a gentle edit.

        So what it loses along the edit's directions is added back before rounding again.
        """
        basis, aim = self.basis.double(), exact
        for _ in range(_ROUNDING_PASSES if dtype.itemsize < 4 else 0):
            aim = aim + (exact - aim.to(dtype)) @ basis.T @ basis
        return aim.to(dtype)

    def preserving_norms(self, matrices: Iterable[Tensor]) -> "Projection":
        """With the scale that gives each output row of these [columns, hidden] weights its old norm."""
        before = after = torch.zeros(self.basis.shape[1])
        for matrix in matrices:
            for part in matrix.split(_COLUMNS_AT_ONCE):
                before = before + part.float().square().sum(0).cpu()
                after = after + self.apply(part).square().sum(0).cpu()
        return replace(self, scale=((before + 1e-20) / (after + 1e-20)).sqrt())


Edit = Mapping[str, Projection]  # by writer name


def orthonormal(directions: Tensor) -> Tensor:
    """Gram-Schmidt over the rows of [..., rank, hidden]. A zero direction stays zero, and so edits nothing."""
    rows: list[Tensor] = []
    for row in directions.unbind(-2):
        for earlier in rows:
            row = row - (row * earlier).sum(-1, keepdim=True) * earlier
        rows.append(torch.nn.functional.normalize(row, dim=-1, eps=1e-6))
    return torch.stack(rows, -2)


@contextmanager
def applied(edit: Edit, writers: Sequence[Writer]) -> Iterator[None]:
    """While this is open, the model behaves as if the edit were in its weights."""
    with ExitStack() as stack:
        for writer in writers:
            if writer.name in edit:
                hook = partial(_edit_output, _LiveProjection(edit[writer.name], writer.bias))
                stack.enter_context(writer.module.register_forward_hook(hook))
        yield


@dataclass(frozen=True)
class Subject:
    """A model to be measured: an engine, with an edit applied live or with none."""

    engine: Engine
    edit: Edit = field(default_factory=dict)
    writers: Sequence[Writer] = ()

    def generate(self, *args: Any, **kwargs: Any) -> list[Reply]:
        with applied(self.edit, self.writers):
            return self.engine.generate(*args, **kwargs)

    def read(self, *args: Any, repeated: bool = False, **kwargs: Any) -> list[Any]:
        """`repeated` says that other edits will read the same sequences, so the unedited layers are worth keeping."""
        layers = [writer.layer for writer in self.writers if writer.name in self.edit]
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
            basis, strength, scale = self._projection.basis, self._projection.strength, self._projection.scale
            scale = torch.ones(basis.shape[1]) if scale is None else scale
            bias = torch.zeros(basis.shape[1]) if self._bias is None else self._bias
            parts: list[np.ndarray] = [arrays.padded(part.detach()).numpy() for part in (basis, scale, bias)]
            self._kernel_arguments = parts[0], np.full(len(basis), float(strength), np.float32), *parts[1:]
        return self._kernel_arguments
