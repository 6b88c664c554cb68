"""The default search against a plain curve-shaped one, given the same time: python -m benchmarks.quality [135M] [360M]

With `--options`, compares the settings of [search] instead, each by its first trial.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import deburr
from benchmarks.common import ROOT, row
from deburr.results import Result

RECIPES = ("apologies", "stock-phrases", "lists")
TRIALS = 10
CURVE = {"search.method": "curve", "search.first_layer": 0, "study.trials": 100_000}
OPTIONS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "`refine_directions = false`": {"search.refine_directions": False},
    '`directions = "shared"`': {"search.directions": "shared"},
    "`orthogonalize = false`": {"search.orthogonalize": False},
    "`winsorize = 0.99`": {"search.winsorize": 0.99},
    "`rank = 2`": {"search.rank": 2},
    "`preserve_norms = true`": {"search.preserve_norms": True},
}


class SearchOver(BaseException):
    pass


class UntilTheHoldout(deburr.Observer):
    def phase(self, name: str) -> None:
        if name == "scoring the holdout":
            raise SearchOver


def search(recipe: str, size: str, settings: dict[str, Any]) -> tuple[Result, float]:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as output:
        model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        config = deburr.Config.from_file(ROOT / "configs" / f"{recipe}.toml", settings, model=model, output=output)
        try:
            deburr.run(config, UntilTheHoldout())
        except SearchOver:
            return Result.read(Path(output)), time.perf_counter() - started
    raise RuntimeError("the study selected no trial")


def cell(result: Result) -> str:
    return f"{result.selected.rate:.0%} at {result.selected.kl:.4f}"


def main() -> None:
    sizes = [size for size in ("135M", "360M") if size in sys.argv] or ["135M", "360M"]
    if "--options" in sys.argv:
        row("", *(f"{recipe}, {size}" for size in sizes for recipe in RECIPES), header=True)
        for label, settings in OPTIONS.items():
            quick = settings | {"study.trials": 1, "search.fit_steps": 15}
            row(label, *(cell(search(recipe, size, quick)[0]) for size in sizes for recipe in RECIPES))
        return
    row("recipe", "model", "original", "goal", "seconds each", "default", "curve", "curve's trials", header=True)
    for size in sizes:
        for recipe in RECIPES:
            fitted, seconds = search(recipe, size, {"study.trials": TRIALS})
            curve, _ = search(recipe, size, CURVE | {"study.timeout": seconds})
            rates = f"{fitted.baseline.rate:.0%}", f"{fitted.goal_rate:.0%}"
            row(recipe, size, *rates, f"{seconds:.0f}", cell(fitted), cell(curve), len(curve.trials))


if __name__ == "__main__":
    main()
