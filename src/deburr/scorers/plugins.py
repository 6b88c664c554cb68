"""Users' own scorers, from a module path, a file or an entry point."""

import hashlib
import importlib.util
import inspect
import math
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from deburr.config import ScorerSpec
from deburr.errors import DeburrError, InputError, NonFiniteError

ENTRY_POINT_GROUP = "deburr.scorers"


@dataclass(frozen=True)
class Sample:
    """What a scorer is given. It returns one number."""

    prompts: list[str]  # the target prompts of the split being scored
    replies: list[str]  # the edited model's whole answers to them
    generate: Callable[[list[str]], list[str]]  # the edited model's answers to any other prompts


class Plugin:
    def __init__(self, spec: ScorerSpec) -> None:
        self.spec = spec
        try:
            self._function = _load(spec.scorer)
            inspect.signature(self._function).bind(None, **spec.options)
        except Exception as error:  # importing runs the user's code, which may raise anything
            raise InputError(f"cannot load scorer {spec.scorer}: {type(error).__name__}: {error}") from error

    def source_digest(self) -> str:
        file = getattr(inspect.getmodule(self._function), "__file__", None)
        return hashlib.sha256(Path(file).read_bytes().replace(b"\r\n", b"\n") if file else b"").hexdigest()

    def score(self, sample: Sample) -> float:
        try:
            value = float(self._function(sample, **self.spec.options))
        except DeburrError:
            raise
        except Exception as error:
            raise DeburrError(f"scorer {self.spec.label} failed: {type(error).__name__}: {error}") from error
        if not math.isfinite(value):
            raise NonFiniteError(f"scorer {self.spec.label} returned {value}")
        return value

    def violation(self, value: float) -> float:
        """Positive by as much as the value is out of bounds."""
        low, high = self.spec.min, self.spec.max
        return max(-math.inf if low is None else low - value, -math.inf if high is None else value - high)


def _load(reference: str) -> Any:
    place, _, name = reference.rpartition(":")
    if place.endswith(".py"):
        spec = importlib.util.spec_from_file_location(f"deburr_scorer_{Path(place).stem}", place)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return getattr(module, name)
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=reference):
        return entry_point.load()
    return pkgutil.resolve_name(reference)
