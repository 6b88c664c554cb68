"""From a trial's parameters to its edit. Needs no model, so that any stored trial can be exported."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from deburr.config import Search
from deburr.directions import Directions
from deburr.edit import Edit, Projection, orthonormal

Params = Mapping[str, float]
_NEGLIGIBLE = 0.01
_KINDS = ("attention", "mlp")


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False


@dataclass(frozen=True)
class Site:
    """A writer, as far as the search needs to know it."""

    name: str
    layer: int
    branch: int
    gain: Tensor | None

    @property
    def kind(self) -> str:
        return _KINDS[min(self.branch, 1)]


@dataclass(frozen=True)
class Fit:
    """One row for each edited branch."""

    strengths: Tensor  # [branches]
    offsets: Tensor  # [branches, rank, hidden]: added to the directions


class Space:
    """With a fit, parameters rescale and reshape it. Without one, they draw a bell curve over the layers."""

    def __init__(self, settings: Search, sites: Sequence[Site], directions: Directions, fit: Fit | None = None) -> None:
        self.settings, self.directions, self.fit = settings, directions, fit
        self._last_layer = len(directions.basis) - 1
        self.first_layer = int(settings.first_layer * len(directions.basis))
        self.sites = [site for site in sites if site.layer >= self.first_layer]
        self.branches = {
            branch: row for row, branch in enumerate(dict.fromkeys((s.layer, s.branch) for s in self.sites))
        }
        self.ranges = self._curve_ranges() if fit is None else self._fitted_ranges()

    def first_trials(self) -> list[dict[str, float]]:
        """The best guess, a stronger one, and weaker ones that sketch the rest of the front."""
        if self.fit is not None:
            return [self.centre() | {"scale": scale} for scale in (1.0, 1.25, 0.5, 0.25)]
        return [self.centre() | {f"{kind}_strength": strength for kind in _KINDS} for strength in (1.0, 0.5)]

    def centre(self) -> dict[str, float]:
        middles = {name: (bounds.low + bounds.high) / 2 for name, bounds in self.ranges.items()}
        return middles if self.fit is None else middles | {"scale": 1.0}

    def edit(self, params: Params, matrices: Callable[[str], Iterable[Tensor]]) -> Edit:
        """`matrices(name)` gives a writer's weights, which only a norm-preserving edit reads."""
        edit = self.projections(params, self.fit)
        if self.settings.preserve_norms:
            return {name: projection.preserving_norms(matrices(name)) for name, projection in edit.items()}
        return edit

    def projections(self, params: Params, fit: Fit | None) -> dict[str, Projection]:
        """Differentiable in `fit`. A parameter that is left out changes nothing."""
        edit = {}
        for site in self.sites:
            row = self.branches[site.layer, site.branch]
            shared = params.get("direction_layer", self._shared_layer())
            basis = self.directions.at(shared if self.settings.directions == "shared" else site.layer)
            if fit is None:
                strength: float | Tensor = self._curve(params, site)
                if strength < _NEGLIGIBLE:
                    continue
            else:
                strength = fit.strengths[row] * self._reshaping(params, site)
                basis = basis + params.get("refinement", 1.0) * fit.offsets[row]
            # Behind a norm, the stream receives gain * output, so gain * direction is what must leave the output.
            edit[site.name] = Projection(orthonormal(basis if site.gain is None else basis * site.gain), strength)
        return edit

    def _depth(self, site: Site) -> float:
        return (site.layer - self.first_layer) / max(self._last_layer - self.first_layer, 1)

    def _curve(self, params: Params, site: Site) -> float:
        distance = (self._depth(site) - params[f"{site.kind}_centre"]) / params[f"{site.kind}_width"]
        return params[f"{site.kind}_strength"] * math.exp(-(distance**2) / 2)

    def _reshaping(self, params: Params, site: Site) -> float:
        depth = 2 * self._depth(site) - 1
        shape = {"balance": 1 if site.kind == "mlp" else -1, "tilt": depth, "bulge": 1 - 3 * depth**2}
        return params.get("scale", 1.0) * math.exp(sum(params.get(name, 0.0) * value for name, value in shape.items()))

    def _shared_layer(self) -> int:
        return self.first_layer + int(torch.argmax(self.directions.separation[self.first_layer :]))

    def _fitted_ranges(self) -> dict[str, Range]:
        ranges = {
            "scale": Range(0.25, 2.5, log=True),
            "balance": Range(-0.5, 0.5),
            "tilt": Range(-0.8, 0.8),
            "bulge": Range(-0.3, 0.3),
        }
        if self.settings.refine_directions:
            ranges["refinement"] = Range(0.5, 1.5)
        if self.settings.directions == "shared":
            ranges["direction_layer"] = Range(self._shared_layer() - 1.5, self._shared_layer() + 1.5)
        return ranges

    def _curve_ranges(self) -> dict[str, Range]:
        shape = {"strength": Range(0.0, 1.6), "centre": Range(0.0, 1.0), "width": Range(0.05, 1.0, log=True)}
        ranges = {f"{kind}_{name}": bounds for kind in _KINDS for name, bounds in shape.items()}
        if self.settings.directions == "shared":
            ranges["direction_layer"] = Range(self.first_layer, self._last_layer)
        return ranges
