"""Where the fit stands after a round. Nothing else carries over, so it can be resumed from here."""

from dataclasses import dataclass

from deburr.edit.space import Fit
from deburr.measure.passages import Slip


@dataclass(frozen=True)
class FitState:
    fit: Fit
    original: dict[str, list[Slip]]  # by habit
    surviving: dict[str, list[Slip]]  # those that the edit so far had not stopped
