"""deburr.json: marks a folder as ours, and holds all that is needed to rebuild its weights."""

import json
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError

from deburr.edit import Edit, Projection
from deburr.errors import InputError
from deburr.files import read_text
from deburr.results import FORMAT_VERSION, Holdout, Trial, Verification, require_known_format

MANIFEST_FILE = "deburr.json"
Format = Literal["merged", "lora"]


class StoredProjection(BaseModel):
    strength: float
    basis: list[list[float]]
    scale: list[float] | None = None
    tensors: dict[str, int] | None = None  # where the writer's weights are on disk, if they can be merged


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    format: Format
    base_model: str
    base_revision: str | None
    base_weights: str
    markers: list[str]
    baseline_rate: float
    trial: Trial
    holdout: Holdout | None = None
    verification: Verification | None = None
    files: list[str] = []
    projections: dict[str, StoredProjection]

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            content: Any = json.loads(read_text(path, 2_000_000_000))
            require_known_format(content.get("format_version"), path)
            return cls.model_validate(content)
        except (json.JSONDecodeError, ValidationError, AttributeError):
            raise InputError(f"{path} is not an export's {MANIFEST_FILE}, or is damaged") from None

    def edit(self) -> Edit:
        return {
            name: Projection(torch.tensor(p.basis), p.strength, None if p.scale is None else torch.tensor(p.scale))
            for name, p in self.projections.items()
        }


def stored_projections(edit: Edit, placements: dict[str, dict[str, int]]) -> dict[str, StoredProjection]:
    return {
        name: StoredProjection(
            strength=float(projection.strength),
            basis=projection.basis.tolist(),
            scale=None if projection.scale is None else projection.scale.tolist(),
            tensors=placements.get(name),
        )
        for name, projection in edit.items()
    }
