"""The default search against a plain curve-shaped one, given the same time: python -m benchmarks.quality"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import deburr
from benchmarks.common import ROOT, row
from deburr.results import Result

RECIPES = ("apologies", "stock-phrases", "lists")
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M"])
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--fit-steps", type=int, default=45)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--options", action="store_true", help="compare the settings of [search] instead")
    arguments = parser.parse_args()
    cases = [(recipe, size) for size in arguments.sizes for recipe in arguments.recipes]
    budget = {"study.trials": arguments.trials, "search.fit_steps": arguments.fit_steps}
    budget |= {"target.remove": "behaviour", "decoding.temperature": 0}
    if arguments.options:
        row("", *map(", ".join, cases), header=True)
        for label, settings in OPTIONS.items():
            row(label, *(cell(search(*case, budget | settings)[0]) for case in cases))
        return
    row("recipe", "model", "original", "seconds each", "fitted", "curve", "curve's trials", header=True)
    for case in cases:
        fitted, seconds = search(*case, budget)
        curve, _ = search(*case, CURVE | {"study.timeout": seconds})
        row(*case, f"{fitted.baseline.rate:.0%}", f"{seconds:.0f}", cell(fitted), cell(curve), len(curve.trials))


if __name__ == "__main__":
    main()
