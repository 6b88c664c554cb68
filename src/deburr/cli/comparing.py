"""The text of `deburr compare`."""

from collections.abc import Callable, Iterator, Mapping

from deburr.changes import CONTENT_LOST, PHRASE_ROSE
from deburr.cli.display import one_line
from deburr.cli.terminal import table
from deburr.results import Holdout

_EXAMPLES = 6


def side_by_side(holdouts: Mapping[int, Holdout]) -> str:
    labels, sides = [f"trial {number}" for number in holdouts], list(holdouts.values())
    lines = [table([("On the holdout", "original", *labels), *_scores(sides), *_changes(sides)])]
    flags = [f"{label}: {flag}" for label, side in zip(labels, sides) for flag in side.flags]
    lines += ["", *flags] * bool(flags)
    targets = [row for row, example in enumerate(sides[0].examples) if not example.neutral][: _EXAMPLES - 1]
    for row in (*targets, len(sides[0].examples) - 1):
        first = sides[0].examples[row]
        texts = first.prompt, first.before, *(side.examples[row].after for side in sides)
        lines += ["", table(list(zip(("prompt", "original", *labels), map(one_line, texts))))]
    return "\n".join(lines)


def _scores(sides: list[Holdout]) -> Iterator[tuple[str, ...]]:
    def row(name: str, original: str, cell: Callable[[Holdout], str]) -> tuple[str, ...]:
        return name, original, *map(cell, sides)

    yield row("verdict", "", lambda side: side.verdict or "")
    for name, rate in sides[0].baseline_rates.items():
        yield f"rate of {name}", f"{rate:.0%}", *(f"{side.habits[name].rate:.0%}" for side in sides)
    for name in sides[0].keep:
        yield f"keeps {name}", "", *(f"{side.keep[name]:.0%}" for side in sides)
    yield row("KL", "0", lambda side: f"{side.kl:.4f}")
    yield row("first-token KL", "0", lambda side: f"{side.first_token_kl:.4f}")


def _changes(sides: list[Holdout]) -> Iterator[tuple[str, ...]]:
    """Each trial has phrases of its own, so those are left to the flags."""
    keyed = [{(one.prompts, one.decoding, one.name): one for one in side.changes} for side in sides]
    for key in sorted(key for key in keyed[0] if key[2] not in (CONTENT_LOST, PHRASE_ROSE)):
        first, changes = keyed[0][key], [side.get(key) for side in keyed]
        cells = [one.figure(one.after) + " !" * one.flagged if one else "" for one in changes]
        if first.before or any(one and one.after for one in changes):
            yield "{}, {}: {}".format(*key), first.figure(first.before), *cells
