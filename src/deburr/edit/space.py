"""From a trial's parameters to its edit. A study stores each trial's edit, so all of this is free to change."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from deburr.config import Search
from deburr.edit.directions import Directions
from deburr.edit.projection import Edit, Projection, orthonormal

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
    """A writer, as far as a study needs to know it without the model."""

    name: str
    layer: int
    branch: int
    gain: list[float] | None = None
    tensors: dict[str, int] | None = None  # its weights on disk and their residual axes, if they can be merged

    @property
    def kind(self) -> str:
        return _KINDS[min(self.branch, 1)]


@dataclass(frozen=True)
class Taught:
    """Some of what a fit taught the model to say instead, and its mean negative log-probability before and after."""

    phrases: list[tuple[list[int], int]]  # tokens, and how many of the last ones are the phrase
    before: float
    after: float


@dataclass(frozen=True)
class Fit:
    """One row for each edited branch."""

    strengths: Tensor  # [branches, habits]
    offsets: Tensor  # [branches, habits * rank, hidden]: added to the directions
    taught: dict[str, Taught] = field(default_factory=dict)  # for each habit whose meaning stays

    def to(self, device: torch.device) -> Fit:
        return Fit(self.strengths.to(device), self.offsets.to(device), self.taught)


class Space:
    """With a fit, parameters rescale and reshape it. Without one, they draw a bell curve over the layers.

    Each habit has its own directions and strengths, and they share one projection in each writer.
    """

    def __init__(
        self, settings: Search, sites: Sequence[Site], directions: Sequence[Directions], fit: Fit | None = None
    ) -> None:
        self.settings, self.directions, self.fit = settings, directions, fit
        self.layers, self.rank, self.hidden = directions[0].basis.shape
        self.first_layer = first_edited_layer(settings, self.layers)
        self.sites = [site for site in sites if site.layer >= self.first_layer]
        self.branches = {
            branch: row for row, branch in enumerate(dict.fromkeys((s.layer, s.branch) for s in self.sites))
        }
        self._gains = torch.tensor([[site.gain or [1.0] * self.hidden] for site in self.sites])
        self.ranges = self._curve_ranges() if fit is None else self._fitted_ranges()
        self.ranges |= {f"share_{habit + 1}": Range(0.6, 1 / 0.6, log=True) for habit in range(1, len(directions))}

    @property
    def centre(self) -> dict[str, float]:
        """The best guess. With a fit, it is that fit unchanged."""
        centre = {name: (bounds.low + bounds.high) / 2 for name, bounds in self.ranges.items()}
        return centre | {name: 1.0 for name in centre if name.startswith("share_") or name in self.overall}

    @property
    def overall(self) -> list[str]:
        """The parameters that set the whole edit's strength."""
        return ["scale"] if self.fit is not None else [f"{kind}_strength" for kind in _KINDS]

    def edit(self, params: Params, fit: Fit | None = None) -> Edit:
        """Of the space's own fit or the given one, in which it is differentiable. A missing parameter does nothing."""
        fit, device = fit or self.fit, fit.offsets.device if fit else None
        shares = torch.tensor([params.get(f"share_{habit + 1}", 1.0) for habit in range(len(self.directions))])
        shared = params.get("direction_layer", self._shared_layer()) if self.settings.directions == "shared" else None
        layers = [site.layer if shared is None else shared for site in self.sites]
        at = {layer: torch.cat([one.at(layer) for one in self.directions]) for layer in set(layers)}
        shape = torch.tensor([(self._reshaping if fit else self._curve)(params, site) for site in self.sites])
        bases, strengths = torch.stack([at[layer] for layer in layers]).to(device), (shape[:, None] * shares).to(device)
        if fit is not None:
            rows = [self.branches[site.layer, site.branch] for site in self.sites]
            bases = bases + params.get("refinement", 1.0) * fit.offsets[rows]
            strengths = strengths * fit.strengths[rows]
        # Behind a norm, the stream receives gain * output, so gain * direction is what must leave the output.
        bases = orthonormal(bases * self._gains.to(device))
        strengths = strengths.repeat_interleave(self.rank, 1)
        each = zip(self.sites, map(Projection, bases.unbind(), strengths.unbind(), strict=True))
        return Edit({site.name: one for site, one in each if fit or one.strengths.max() >= _NEGLIGIBLE})

    def _depth(self, site: Site) -> float:
        return (site.layer - self.first_layer) / max(self.layers - 1 - self.first_layer, 1)

    def _curve(self, params: Params, site: Site) -> float:
        distance = (self._depth(site) - params[f"{site.kind}_centre"]) / params[f"{site.kind}_width"]
        return params[f"{site.kind}_strength"] * math.exp(-(distance**2) / 2)

    def _reshaping(self, params: Params, site: Site) -> float:
        depth = 2 * self._depth(site) - 1
        shape = {"balance": 1 if site.kind == "mlp" else -1, "tilt": depth, "bulge": 1 - 3 * depth**2}
        return params.get("scale", 1.0) * math.exp(sum(params.get(name, 0.0) * value for name, value in shape.items()))

    def _shared_layer(self) -> int:
        separation = torch.stack([one.separation for one in self.directions]).sum(0)
        return self.first_layer + int(torch.argmax(separation[self.first_layer :]))

    def _fitted_ranges(self) -> dict[str, Range]:
        ranges = {
            "scale": Range(0.05, 2.5, log=True),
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
            ranges["direction_layer"] = Range(self.first_layer, self.layers - 1)
        return ranges


def first_edited_layer(settings: Search, layers: int) -> int:
    return int(settings.first_layer * layers)
