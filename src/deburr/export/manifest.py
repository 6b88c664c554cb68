"""deburr.json: says what an export is, vouches for its files, and holds all that is needed to rebuild its weights."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, ValidationError, model_validator

from deburr.changes import Verdict
from deburr.decoding import GREEDY, Decoding
from deburr.edit.projection import Edit, Projection
from deburr.edit.space import Site
from deburr.errors import InputError
from deburr.files import read_text
from deburr.model.fingerprint import WEIGHTS, Fingerprint
from deburr.model.source import ModelSource
from deburr.ownership import BLANK_SEAL
from deburr.results import FORMAT_VERSION, LONE_HABIT, Holdout, TaskScore, Trial, Verification, require_known_format

MANIFEST_FILE = "deburr.json"
Format = Literal["merged", "lora"]


class StoredProjection(BaseModel):
    strength: float | list[float]  # for all directions, or for each
    basis: list[list[float]]
    scale: list[float] | None = None
    tensors: dict[str, int] | None = None  # where the writer's weights are on disk, if they can be merged


class StoredHabit(BaseModel):
    name: str
    markers: list[str]
    judged_by: list[str] = []  # if it has no markers
    stays: bool = False
    goal: float | None  # format 1 did not record it
    baseline_rate: float


class Ancestor(BaseModel):
    """An earlier edit that the base model already had."""

    base_model: str
    base_revision: str | None
    habits: list[StoredHabit]
    verdict: Verdict | None


class Manifest(BaseModel):
    seal: str = BLANK_SEAL
    format_version: int = FORMAT_VERSION
    format: Format
    base_model: str
    base_revision: str | None
    base_weights: str
    base: Fingerprint = {}
    markers: list[str]  # of all habits to remove
    baseline_rate: float
    habits: list[StoredHabit] = []
    decoding: Decoding = GREEDY
    trial: Trial
    scale: float = 1.0  # the share of that trial's strength
    holdout: Holdout | None = None
    verification: Verification | None = None
    tasks: list[TaskScore] = []
    ancestors: list[Ancestor] = []  # the first edit first
    notes: list[str] = []
    files: list[str] = []
    checksums: dict[str, str] = {}  # SHA-256 of every other file
    projections: dict[str, StoredProjection]

    @model_validator(mode="after")
    def _from_format_1(self) -> Self:
        lone = StoredHabit(name=LONE_HABIT, markers=self.markers, goal=None, baseline_rate=self.baseline_rate)
        self.habits, self.base = self.habits or [lone], self.base or {WEIGHTS: self.base_weights}
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in (*self.files, *self.checksums)):
            raise ValueError("it names a file outside its folder")
        return self

    @classmethod
    def read(cls, path: Path) -> Manifest:
        try:
            content: Any = json.loads(read_text(path, 2_000_000_000))
            require_known_format(content.get("format_version"), path)
            return cls.model_validate(content)
        except json.JSONDecodeError, ValidationError, AttributeError:
            raise InputError(f"{path} is not an export's {MANIFEST_FILE}, or is damaged") from None

    def edit(self) -> Edit:
        def projection(stored: StoredProjection) -> Projection:
            strength = stored.strength if isinstance(stored.strength, float) else torch.tensor(stored.strength)
            scale = None if stored.scale is None else torch.tensor(stored.scale)
            return Projection(torch.tensor(stored.basis), strength, scale)

        return Edit({name: projection(stored) for name, stored in self.projections.items()})


def ancestors_of(source: ModelSource) -> list[Ancestor]:
    if not (source.folder / MANIFEST_FILE).is_file():
        return []
    last = Manifest.read(source.folder / MANIFEST_FILE)
    own = last.model_dump(include={"base_model", "base_revision", "habits"})
    return [*last.ancestors, Ancestor(**own, verdict=last.holdout.verdict if last.holdout else None)]


def stored_projections(edit: Edit, sites: Sequence[Site]) -> dict[str, StoredProjection]:
    def strength(projection: Projection) -> float | list[float]:
        each = [projection.strength] if isinstance(projection.strength, float) else projection.strengths.tolist()
        return each[0] if len(set(each)) == 1 else each

    tensors = {site.name: site.tensors for site in sites}
    return {
        name: StoredProjection(
            strength=strength(projection),
            basis=projection.basis.tolist(),
            scale=None if projection.scale is None else projection.scale.tolist(),
            tensors=tensors[name],
        )
        for name, projection in edit.projections.items()
    }
