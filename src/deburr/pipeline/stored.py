"""A study's stored values, read back as objects. Nothing here is computed from the user's files."""

from functools import cached_property
from typing import Any

import torch

from deburr.config import Config, Search
from deburr.directions import Directions
from deburr.evaluation import Encoded
from deburr.results import Baseline, Holdout
from deburr.scorers.divergence import Passage
from deburr.scorers.spans import MarginProbe, Span
from deburr.search.space import Fit, Site, Space
from deburr.study.artifacts import Artifacts
from deburr.study.definition import WEIGHTS

DEFINITION, PROMPTS, BASELINE, WRITERS = "definition.json", "prompts.json", "baseline.json", "writers.json"
DIRECTIONS, FIT = "directions.safetensors", "fit.safetensors"


def holdout_name(trial: int) -> str:
    return f"holdout-{trial}.json"


class StoredStudy:
    def __init__(self, artifacts: Artifacts) -> None:
        self.artifacts = artifacts

    @cached_property
    def definition(self) -> dict[str, Any]:
        return self.artifacts.require(DEFINITION)

    @property
    def weights(self) -> str:
        return self.definition["model"][WEIGHTS]

    @cached_property
    def prompts(self) -> Encoded:
        return Encoded(**self.artifacts.require(PROMPTS))

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline(**self._baseline["scores"])

    @cached_property
    def directions(self) -> Directions:
        return Directions(**self.artifacts.require(DIRECTIONS))

    @cached_property
    def placements(self) -> dict[str, dict[str, int]]:
        return {writer["name"]: writer["tensors"] for writer in self._writers if writer["tensors"]}

    @cached_property
    def unfitted_space(self) -> Space:
        sites = [
            Site(w["name"], w["layer"], w["branch"], None if w["gain"] is None else torch.tensor(w["gain"]))
            for w in self._writers
        ]
        return Space(Search(**self.definition["settings"]["search"]), sites, self.directions)

    @cached_property
    def space(self) -> Space:
        plain = self.unfitted_space
        fit = Fit(self._fit["strengths"], self._fit["offsets"]) if "strengths" in self._fit else None
        return Space(plain.settings, plain.sites, plain.directions, fit)

    @property
    def why_unfitted(self) -> str | None:
        return self._fit.get("skipped")

    @property
    def margin_probe(self) -> MarginProbe | None:
        return MarginProbe(self.spans, self._fit["margin"]) if "margin" in self._fit else None

    @property
    def spans(self) -> list[Span]:
        return [Span(**span) for span in self._baseline["spans"]]

    @property
    def marked_prompts(self) -> list[int]:
        return self._baseline["marked"]

    @property
    def passages(self) -> list[Passage]:
        return [Passage(**passage) for passage in self._baseline["passages"]]

    def holdout(self, trial: int) -> Holdout | None:
        stored = self.artifacts.get(holdout_name(trial))
        return None if stored is None else Holdout(**stored)

    def config(self, **changes: Any) -> Config:
        """The config that the study began with, as far as it says how to load and score the model."""
        return Config.model_validate(self.definition["config"] | {"dtype": self.definition["dtype"]} | changes)

    @cached_property
    def _baseline(self) -> dict[str, Any]:
        return self.artifacts.require(BASELINE)

    @cached_property
    def _writers(self) -> list[dict[str, Any]]:
        return self.artifacts.require(WRITERS)

    @cached_property
    def _fit(self) -> dict[str, Any]:
        return self.artifacts.require(FIT)
