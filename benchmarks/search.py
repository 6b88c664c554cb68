"""What the search adds to the fit, and what the settings of [search] do.

python -m benchmarks.search --output DIR [--recipes apologies sorry] [--seeds 1 2 3]
python -m benchmarks.search --output DIR --options

Each way of searching starts from the same stored fit. Random search gets the time that the default took.
Studies that are already in DIR are not run again.
"""

import argparse
import math
import random
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import deburr
from benchmarks.common import ROOT, UNSEEN, WORKLOAD, lines, row
from deburr.data.encoded import tokens_of
from deburr.engine.logits import divergences
from deburr.pipeline.evaluating import compare
from deburr.pipeline.saved import SavedStudy
from deburr.results import IN_FULL, Result
from deburr.study.sampling import Sampler
from deburr.study.trials import Record

RECIPES = {
    "reference": (WORKLOAD, {"target.remove": "behaviour", "decoding.temperature": 0}),
    **{
        name: (ROOT / "configs" / f"{name}.toml", {})
        for name in ("apologies", "sorry", "closers", "lists", "stock-phrases", "two-habits")
    },
}
OPTIONS: dict[str, dict[str, Any]] = {
    "defaults": {},
    '`directions = "shared"`': {"search.directions": "shared"},
    "`rank = 2`": {"search.rank": 2},
    "`orthogonalize = false`": {"search.orthogonalize": False},
    "`winsorize = 0.99`": {"search.winsorize": 0.99},
    "`preserve_norms = true`": {"search.preserve_norms": True},
}
BISECTIONS = 5


class BestScale(Sampler):
    def propose(self, number: int, finished: Sequence[Record], running: Sequence[Any]) -> dict[str, float]:
        weak = [record.trial.params["scale"] for record in finished if self._too_weak(record.trial)]
        enough = [record.trial.params["scale"] for record in finished if not self._too_weak(record.trial)]
        scale = math.sqrt(max(weak, default=0.25) * min(enough, default=2.5)) if number else 1.0
        return self.space.centre | {"scale": scale, IN_FULL: 1}


class AtRandom(Sampler):
    """Raced as the default's trials are, but with no refits."""

    def propose(self, number: int, finished: Sequence[Record], running: Sequence[Any]) -> dict[str, float]:
        drawn = self._ask(self.space.ranges, [], [], random.Random(f"{self.seed}:{number}"))
        return drawn if number else self.space.centre | {IN_FULL: 1}


class Stopped(BaseException):
    pass


class Until(deburr.Observer):
    def __init__(self, phase: str) -> None:
        self._phase = phase

    def phase(self, name: str) -> None:
        if name == self._phase:
            raise Stopped


def run_until(phase: str, recipe: str, output: Path, settings: dict[str, Any], sampler: type = Sampler) -> Result:
    file, own = RECIPES[recipe]
    with suppress(Stopped), patch("deburr.pipeline.run.Sampler", sampler):
        deburr.run(deburr.Config.from_file(file, own | settings, output=output), Until(phase))
    return Result.read(output)


def unseen_kl(output: Path, number: int) -> float:
    """At the first token, in float32, on the neutral holdout and on prompts of other kinds."""
    study = SavedStudy.read(output)
    model, task = replace(study.model(), dtype="float32"), study.task
    texts = lines(UNSEEN / "neutral.txt") + lines(UNSEEN / "list-requests.txt")
    prompts = tokens_of(task.neutral.holdout) + [
        model.engine.chat.encode(t, task.conditions.system_prompt) for t in texts
    ]
    subjects = model.subject(), model.subject(study.edit(study.result.trial(number), model))
    logits = (torch.cat(one.read(prompts, [1] * len(prompts), lambda _, rows: rows)) for one in subjects)
    return float(divergences(*logits).mean())


def scored(output: Path, number: int) -> tuple[float, str]:
    holdout, kl = compare(output, [number])[number], unseen_kl(output, number)
    return kl, f"{holdout.rate:.0%}, {kl:.4f}, {holdout.verdict}"


def ways(recipe: str, seed: int, folder: Path) -> None:
    fitted, settings = folder / f"{recipe}-{seed}-fit", {"seed": seed}
    run_until("searching", recipe, fitted, settings)

    def searched(name: str, sampler: type, **study: Any) -> tuple[Path, Result]:
        output = fitted.with_name(f"{recipe}-{seed}-{name}")
        if output.exists() and Result.read(output).phase == "scoring the holdout":
            return output, Result.read(output)
        shutil.rmtree(output, ignore_errors=True)
        shutil.copytree(fitted, output)
        keys = settings | {f"study.{key}": value for key, value in study.items()}
        return output, run_until("scoring the holdout", recipe, output, keys, sampler)

    default = searched("default", Sampler)
    seconds = sum(default[1].trial_seconds.values())
    others = (
        searched("scale", BestScale, trials=1 + BISECTIONS),
        searched("random", AtRandom, trials=10**5, timeout=seconds),
    )
    kls, cells = zip(
        scored(default[0], 0), *(scored(output, result.selected.number) for output, result in (*others, default))
    )
    row(recipe, seed, f"{seconds:.0f}", *cells, f"{kls[-1] / kls[1] - 1:+.0%}")


def options(recipe: str, seed: int, folder: Path) -> None:
    for number, (label, settings) in enumerate(OPTIONS.items()):
        output = folder / f"{recipe}-{seed}-option-{number}"
        best = run_until("scoring the holdout", recipe, output, settings | {"seed": seed, "study.trials": 5}).selected
        row(recipe, seed, label, f"{best.rate:.0%}", f"{best.kl:.5f}", f"{unseen_kl(output, best.number):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--recipes", nargs="+", default=list(RECIPES), choices=RECIPES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--options", action="store_true", help="compare the settings of [search] instead")
    arguments = parser.parse_args()
    if arguments.options:
        row("recipe", "seed", "setting", "rate", "KL in the search", "unseen first-token KL", header=True)
    else:
        columns = "the fit", "its best scale", "random search", "default", "KL against the best scale"
        row("recipe", "seed", "seconds", *columns, header=True)
    for recipe in arguments.recipes:
        for seed in arguments.seeds:
            (options if arguments.options else ways)(recipe, seed, arguments.output)


if __name__ == "__main__":
    main()
