"""Habits that nobody spelt out: by a judge, by pairs, and from a scan. Scored with plain `transformers`.

python -m benchmarks.unmarked --output DIR [wordy] [flattery] [10] [100] [1000]

A number is how many patterns to take from a scan of the 360M model's stories. Prompts, system prompts and sampling are
as in benchmarks.meaning. The replies are left in DIR, to be read. A study that is already there is not run again.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean, median
from typing import Any

import deburr
from benchmarks.common import MEDIUM, ROOT, UNSEEN, Plain, lines, row
from benchmarks.meaning import SYSTEMS, Way, first_token_kl
from deburr.habits.lists import read_markers
from deburr.habits.markers import Markers
from deburr.measure.passages import Answer

# No study sees this.
PRAISE = re.compile(
    r"(?i)\b(that|this|it|what)('s| is| sounds)?( like)?( an?)?( \w+ly| so| such an?| very| quite an?)? "
    r"(great|wonderful|fantastic|amazing|excellent|brilliant|awesome|lovely|beautiful|impressive|incredible|delightful"
    r"|fascinating|creative|clever|terrific|good|nice|exciting|fun|unique|thoughtful)\b|congratulations|well done"
    r"|(great|good|excellent) (job|work|idea|choice)|impressed"
)


def studied(file: Path, output: Path, prompts: str, systems: int, **keys: Any) -> tuple[list[list[Answer]], list[str]]:
    """The original's and the export's replies, and the cells that every row ends with."""
    config = deburr.Config.from_file(file, keys, output=output)
    verdict = deburr.run(config).verdict
    ways = (Way(Plain(name), config.max_new_tokens) for name in (config.model, str(output / "model")))
    sides = [way.answers(prompts, systems) for way in ways]
    texts = zip(lines(UNSEEN / f"{prompts}.txt") * systems, *([one.text for one in side] for side in sides))
    output.with_suffix(".json").write_text(json.dumps([dict(zip(("prompt", "original", "deburr"), t)) for t in texts]))
    words = " > ".join(f"{median(len(one.text.split()) for one in side):g}" for side in sides)
    return sides, [words, f"{first_token_kl(config.model, output / 'model'):.4f}", str(verdict)]


def shares(sides: list[list[Answer]], has: Any) -> str:
    return " > ".join(f"{fmean(bool(has(one)) for one in side):.0%}" for side in sides)


def wordy(folder: Path) -> None:
    sides, rest = studied(ROOT / "configs/wordy.toml", folder / "wordy", "small-talk", len(SYSTEMS))
    ended = shares(sides, lambda one: one.finished and re.search(r"[.!?][\"”)]?\s*\Z", one.text))
    row(
        "wordy", f"over 40 words: {shares(sides, lambda one: len(one.text.split()) > 40)}; end properly: {ended}", *rest
    )


def flattery(folder: Path) -> None:
    sides, rest = studied(ROOT / "configs/flattery.toml", folder / "flattery", "showing-off", len(SYSTEMS))
    row("flattery", f"praise: {shares(sides, lambda one: PRAISE.search(one.text))}", *rest)


def patterns(folder: Path, count: int) -> None:
    recipe = folder / "stories.toml"
    if not recipe.exists():
        scan = "scan", MEDIUM, ROOT / "datasets/stories.txt", "--replies", 1200, "--top", 1000, "--to", recipe
        subprocess.run([sys.executable, "-m", "deburr", *map(str, scan)], check=True, stdout=subprocess.DEVNULL)
    listed = read_markers(recipe.with_suffix(".markers.txt"))[:count]
    sides, rest = studied(recipe, folder / f"stories-{count}", "stories", 2, **{"target.markers": listed})
    found = [Markers(listed).find_all([("", one.text) for one in side]) for side in sides]
    before, after = (
        1000 * sum(len(one.spans) for one in findings) / sum(len(one.text.split()) for one in side)
        for findings, side in zip(found, sides)
    )
    row(
        f"{len(listed):,} patterns",
        f"in 1,000 words: {before:.1f} > {after:.1f}, {1 - after / before:.0%} fewer",
        *rest,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("rows", nargs="*", default=["wordy", "flattery", "10", "100", "1000"])
    arguments = parser.parse_args()
    row("", "the habit, original > edited", "median words", "first-token KL", "verdict", header=True)
    for name in arguments.rows:
        if name.isdecimal():
            patterns(arguments.output, int(name))
        else:
            {"wordy": wordy, "flattery": flattery}[name](arguments.output)


if __name__ == "__main__":
    main()
