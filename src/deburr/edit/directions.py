"""From residuals on two prompt sets to the habit's directions, as a plain saveable value."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from deburr.edit.projection import orthonormal
from deburr.errors import NonFiniteError

_POINTS_SHOWN = 200


@dataclass(frozen=True)
class Directions:
    basis: Tensor  # [layers, rank, hidden], orthonormal rows
    separation: Tensor  # [layers]: the gap between the sets along the first direction, in standard deviations
    target_points: Tensor  # [prompts, 2]: the best-separated layer in two dimensions, for the report
    neutral_points: Tensor

    @property
    def best_layer(self) -> int:
        return int(self.separation.argmax())

    def at(self, layer: float) -> Tensor:
        """The directions at a layer, or between two."""
        layer = min(max(layer, 0), len(self.basis) - 1)
        below, above = self.basis[int(layer)], self.basis[min(int(layer) + 1, len(self.basis) - 1)]
        return below if layer == int(layer) else orthonormal(torch.lerp(below, above, layer % 1))


def find_directions(
    target: Tensor, neutral: Tensor, rank: int = 1, orthogonalize: bool = False, winsorize: float = 1.0
) -> Directions:
    """From residuals of shape [prompts, layers, hidden].

    The first direction is the difference of means. Further ones are where the target prompts vary most beside it.
    """
    bases, gaps = [], []
    for layer in range(target.shape[1]):
        shown, plain = (_winsorised(part[:, layer].float(), winsorize) for part in (target, neutral))
        # With the neutral mean first, Gram-Schmidt leaves the rest orthogonal to it.
        rows = torch.stack((plain.mean(0) * orthogonalize, shown.mean(0) - plain.mean(0)))
        if not rows.isfinite().all():
            raise NonFiniteError("The model's residuals are not finite. Try dtype float32.")
        rows = orthonormal(rows)
        bases.append(torch.cat((rows[1:], _main_axes(shown, rows, rank - 1))))
        along = [part @ rows[1] for part in (shown, plain)]
        spread = (sum(part.var(correction=0) for part in along) / 2) ** 0.5
        gaps.append(float((along[0].mean() - along[1].mean()) / (spread + 1e-6)))
    best = gaps.index(max(gaps))
    points = [part[:_POINTS_SHOWN, best].float() for part in (target, neutral)]
    plane = torch.cat((bases[best][:1], _main_axes(torch.cat(points), bases[best][:1], 1)))
    return Directions(torch.stack(bases), torch.tensor(gaps), *(part @ plane.T for part in points))


def _winsorised(residuals: Tensor, quantile: float) -> Tensor:
    """Each prompt's largest coordinates clipped, so that a few massive activations do not set the direction."""
    if quantile == 1:
        return residuals
    limit = residuals.abs().kthvalue(max(round(quantile * residuals.shape[1]), 1), keepdim=True).values
    return residuals.clamp(-limit, limit)


def _main_axes(points: Tensor, excluded: Tensor, count: int) -> Tensor:
    """The points' principal axes, orthogonal to the excluded rows; zeros where they have too few."""
    axes = points.new_zeros(count, points.shape[1])
    if count:
        centred = points - points.mean(0)
        _, spread, found = torch.linalg.svd(centred - centred @ excluded.T @ excluded, full_matrices=False)
        found = found[spread > 1e-4 * centred.norm()][:count]
        # An axis has no sign of its own, and neighbouring layers must agree on one to be interpolated.
        axes[: len(found)] = normalize(found * (found @ points.mean(0)).sign()[:, None], dim=-1)
    return axes
