"""The edit: one projection per writer, applied live to its output or folded into its weights.

Replacing a weight W by (I - s VᵀV) W is the same as replacing the output y by y - s VᵀV y, so a search never
touches weights. Both forms go through `Projection.apply`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_COLUMNS_AT_ONCE = 512
_FOLDED_AT_ONCE = 60_000  # values, so that their float64 copies stay in the processor's cache
_FOLDED_ON_A_CARD = 4_000_000
_ROUNDING_PASSES = 3


@dataclass(frozen=True)
class Projection:
    basis: Tensor  # [rank, hidden], orthonormal rows
    strength: float | Tensor  # for all directions, or [rank]: 1 removes a direction, and more reverses it
    scale: Tensor | None = None  # [hidden]: restores the norms of the weight's rows

    def apply(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Edit vectors that lie along the last axis."""
        values, basis = values.to(dtype), self.basis.to(values.device, dtype)
        strength = self.strength.to(values.device) if isinstance(self.strength, Tensor) else self.strength
        edited = values - (values @ basis.T * strength) @ basis
        return edited if self.scale is None else edited * self.scale.to(values.device)

    def on_output(self, output: Tensor, bias: Tensor | None) -> Tensor:
        """What a writer would have given. Its bias is never edited."""
        return (self.apply(output) if bias is None else self.apply(output - bias) + bias).to(output.dtype)

    @property
    def strengths(self) -> Tensor:
        """One for each direction."""
        return torch.as_tensor(self.strength, dtype=torch.float32).detach().expand(len(self.basis))

    def factors(self) -> tuple[Tensor, Tensor]:
        """`write` [hidden, rank] and `read` [rank, hidden], such that the edit adds `write @ read @ W` to W."""
        if self.scale is None:
            return -self.strengths * self.basis.T, self.basis
        identity = torch.eye(self.basis.shape[1])  # rescaling every row is a change of full rank
        return self.apply(identity).T - identity, identity

    def fold(self, weight: Tensor, axis: int) -> Tensor:
        """The edited weight, in its own dtype. `axis` runs along the residual stream."""
        moved, at_once = weight.movedim(axis, -1), _FOLDED_AT_ONCE if weight.is_cpu else _FOLDED_ON_A_CARD
        columns = moved.reshape(-1, moved.shape[-1]).contiguous().split(-(-at_once // moved.shape[-1]))
        edited = torch.cat([self._round(self.apply(part, torch.float64), weight.dtype) for part in columns])
        return edited.view(moved.shape).movedim(-1, axis).contiguous()

    def _round(self, exact: Tensor, dtype: torch.dtype) -> Tensor:
        """Plain rounding loses any change under half a step, which in 16 bits is much of a gentle edit.

        So what it loses along the edit's directions is added back before rounding again.
        """
        basis, aim = self.basis.to(exact), exact.clone()
        for _ in range(_ROUNDING_PASSES if dtype.itemsize < 4 else 0):
            aim.addmm_((exact - aim.to(dtype).double()) @ basis.T, basis)
        return aim.to(dtype)

    def preserving_norms(self, matrices: Iterable[Tensor]) -> Projection:
        """With the scale that gives each output row of these [columns, hidden] weights its old norm."""
        before = after = torch.zeros(self.basis.shape[1])
        for matrix in matrices:
            for part in matrix.split(_COLUMNS_AT_ONCE):
                before = before + part.float().square().sum(0).cpu()
                after = after + self.apply(part).square().sum(0).cpu()
        return replace(self, scale=((before + 1e-20) / (after + 1e-20)).sqrt())


@dataclass(frozen=True)
class Edit:
    projections: dict[str, Projection]  # by writer name

    def scaled(self, share: float) -> Edit:
        """At a share of its strength, with no norms preserved."""
        return Edit({name: Projection(one.basis, one.strength * share) for name, one in self.projections.items()})

    def preserving_norms(self, matrices: Callable[[str], Iterable[Tensor]]) -> Edit:
        """`matrices(name)` gives a writer's weights."""
        return Edit({name: one.preserving_norms(matrices(name)) for name, one in self.projections.items()})


NO_EDIT = Edit({})


def orthonormal(directions: Tensor) -> Tensor:
    """Gram-Schmidt over the rows of [..., rank, hidden]. A zero direction stays zero, and so edits nothing."""
    rows: list[Tensor] = []
    for row in directions.unbind(-2):
        for earlier in rows:
            row = row - (row * earlier).sum(-1, keepdim=True) * earlier
        rows.append(torch.nn.functional.normalize(row, dim=-1, eps=1e-6))
    return torch.stack(rows, -2)
