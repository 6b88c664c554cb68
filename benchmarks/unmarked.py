"""Habits that nobody spelt out: by a judge, by pairs, and from a scan.

python -m benchmarks.unmarked --output DIR [wordy] [flattery] [10] [100] [1000]

A number is how many patterns to take from a scan of the 360M model's stories. Those rows are the fit at three
strengths, and for 1,000 also the best of three trials. Prompts, system prompts and sampling are as in
benchmarks.meaning. The replies are left in DIR, to be read. A study that is already there is not run again.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import Any

import deburr
from benchmarks.common import MEDIUM, ROOT, UNSEEN, Plain, lines, row
from benchmarks.meaning import SYSTEMS, Way, first_token_kl
from deburr.data.conversation import Conversation
from deburr.habits.lists import read_markers
from deburr.habits.markers import Markers
from deburr.measure.comparison import Comparison
from deburr.measure.passages import Answer
from deburr.pipeline.exporting import export

# No study sees this.
PRAISE = re.compile(
    r"(?i)\b(that|this|it|what)('s| is| sounds)?( like)?( an?)?( \w+ly| so| such an?| very| quite an?)? "
    r"(great|wonderful|fantastic|amazing|excellent|brilliant|awesome|lovely|beautiful|impressive|incredible|delightful"
    r"|fascinating|creative|clever|terrific|good|nice|exciting|fun|unique|thoughtful)\b|congratulations|well done"
    r"|(great|good|excellent) (job|work|idea|choice)|impressed"
)


def studied(file: Path, output: Path, prompts: str) -> tuple[list[list[Answer]], list[str]]:
    """The original's and the export's replies, and the cells that every row ends with."""
    config = deburr.Config.from_file(file, output=output)
    verdict = deburr.run(config).verdict
    ways = (Way(Plain(name), config.max_new_tokens) for name in (config.model, str(output / "model")))
    sides = [way.answers(prompts) for way in ways]
    texts = zip(lines(UNSEEN / f"{prompts}.txt") * len(SYSTEMS), *([one.text for one in side] for side in sides))
    output.with_suffix(".json").write_text(json.dumps([dict(zip(("prompt", "original", "deburr"), t)) for t in texts]))
    words = " > ".join(f"{median(len(one.text.split()) for one in side):g}" for side in sides)
    return sides, [words, f"{first_token_kl(config.model, output / 'model'):.4f}", str(verdict)]


def shares(sides: list[list[Answer]], has: Any) -> str:
    return " > ".join(f"{fmean(bool(has(one)) for one in side):.0%}" for side in sides)


def wordy(folder: Path) -> None:
    sides, rest = studied(ROOT / "configs/wordy.toml", folder / "wordy", "small-talk")
    ended = shares(sides, lambda one: one.finished and re.search(r"[.!?][\"”)]?\s*\Z", one.text))
    row(
        "wordy", f"over 40 words: {shares(sides, lambda one: len(one.text.split()) > 40)}; end properly: {ended}", *rest
    )


def flattery(folder: Path) -> None:
    sides, rest = studied(ROOT / "configs/flattery.toml", folder / "flattery", "showing-off")
    row("flattery", f"praise: {shares(sides, lambda one: PRAISE.search(one.text))}", *rest)


def patterns(folder: Path, count: int) -> None:
    recipe = folder / "stories.toml"
    if not recipe.exists():
        scan = "scan", MEDIUM, ROOT / "datasets/stories.txt", "--replies", 1200, "--top", 1000, "--to", recipe
        subprocess.run([sys.executable, "-m", "deburr", *map(str, scan)], check=True, stdout=subprocess.DEVNULL)
    listed = read_markers(recipe.with_suffix(".markers.txt"))[:count]
    output, trials = folder / f"stories-{count}", 3 if count == 1000 else 1
    result = deburr.run(
        deburr.Config.from_file(recipe, {"target.markers": listed, "study.trials": trials}, output=output)
    )
    markers, texts = Markers(listed), lines(UNSEEN / "stories.txt")
    asked = [Conversation.of(text).with_system(system) for system in SYSTEMS[:2] for text in texts]

    def stories(model: str) -> tuple[list[Answer], float]:
        replies = deburr.Engine.load(model).generate(asked, 100, temperature=0.8, top_k=50)
        matches = sum(len(markers.find("", one.text).spans) for one in replies)
        answers = [Answer(one.text, len(one.tokens), one.finish == "end") for one in replies]
        return answers, 1000 * matches / sum(len(one.text.split()) for one in replies)

    (original, before), best, read = stories(MEDIUM), result.selected.number, {}
    for trial, scale in dict.fromkeys([(0, 0.5), (0, 1.0), (0, 1.4), (best, 1.0)]):
        with tempfile.TemporaryDirectory() as scratch:
            export(output, Path(scratch) / "model", trial, scale=scale)
            (edited, after), kl = stories(f"{scratch}/model"), first_token_kl(MEDIUM, Path(scratch) / "model")
        changes = Comparison(asked, original, edited, [markers], "stories", True).changes()
        flags = ", ".join(one.phrase or one.name for one in changes if one.flagged) or "nothing"
        label, verdict = f"{count:,} patterns, trial {trial} at {scale:g}", (trial, scale) == (best, 1)
        rate = f"in 1,000 words: {before:.1f} > {after:.1f}, {1 - after / before:.0%} fewer"
        row(label, rate, "", f"{kl:.4f}", f"{result.verdict}; " * verdict + f"flagged here: {flags}")
        read[label] = [one.text for one in edited]
    output.with_suffix(".json").write_text(json.dumps({"original": [one.text for one in original]} | read))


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
