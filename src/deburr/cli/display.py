"""The live display of a run, and the summary of a result."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import TYPE_CHECKING

from deburr.batching import Attempt
from deburr.cli.terminal import duration, inert, table
from deburr.observer import Observer
from deburr.results import IN_FULL, Holdout, Interval, Result

if TYPE_CHECKING:
    from rich.text import Text

_RECENT_TRIALS = 30
_VISIBLE_KL = 0.00005
_SHOWN = 300  # characters of a reply


def seconds_left(result: Result) -> float | None:
    """The first trials take far longer than the rest, so they tell nothing."""
    first = {trial.number for trial in result.trials if trial.params.get(IN_FULL)}
    recent = [seconds for number, seconds in result.trial_seconds.items() if number not in first][-_RECENT_TRIALS:]
    return fmean(recent) * max(result.planned_trials - len(result.trial_seconds), 0) if recent else None


class _LiveStatus(Observer):
    def __init__(self) -> None:
        self._started, self._phase, self._batch = time.monotonic(), "starting", "-"
        self._result: Result | None = None

    def phase(self, name: str) -> None:
        self._phase = name

    def batch(self, attempt: Attempt) -> None:
        self._batch = f"{attempt.size} ({attempt.key})" + ("" if attempt.fitted else ", backing off")

    def result(self, result: Result) -> None:
        self._result = result

    def __rich__(self) -> Text:
        from rich.text import Text

        result = self._result
        best, left = (result.selected, seconds_left(result)) if result else (None, None)
        rows = [
            ("phase", self._phase),
            ("trial", f"{len(result.trial_seconds)} of {result.planned_trials}" if result else "-"),
            ("best so far", f"trial {best.number}: rate {best.rate:.0%}, KL {best.kl:.4f}" if best else "-"),
            ("batch size", self._batch),
            (
                "time left",
                (f"about {duration(left)}" if left else "-")
                + f" ({duration(time.monotonic() - self._started)} so far)",
            ),
        ]
        return Text("\n" + inert(table(rows)), style="bold")


@contextmanager
def live_status() -> Iterator[Observer]:
    """On a terminal, a panel under the log lines; elsewhere the log lines alone."""
    from rich.console import Console
    from rich.live import Live

    status, console = _LiveStatus(), Console(stderr=True)
    if not console.is_terminal:
        yield status
        return
    with Live(status, console=console, transient=True, refresh_per_second=2, redirect_stdout=False):
        yield status


def summary(result: Result) -> str:
    states = [trial.state for trial in result.trials + result.failed]
    counts = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
    left = seconds_left(result)
    lines = [
        f"{result.model}: {result.phase}, {len(states)} of {result.planned_trials} trials"
        + (f" ({counts})" if counts else "")
    ]
    lines += [f"Replies are {result.decoding}."]
    lines += [f"About {duration(left)} of trials left for one worker."] if left else []
    best = result.selected
    if best is not None and best.holdout is not None:
        lines = [verdict_summary(best.holdout), "", *lines]
    if result.baseline is not None:
        names = list(result.goals)
        rows = [
            ("Pareto front", *(names if len(names) > 1 else ["rate"]), "KL", "first-token KL", ""),
            ("original", *(f"{result.baseline.habits[name].rate:.0%}" for name in names), "0", "0", ""),
        ]
        for trial in sorted((t for t in result.trials if t.number in result.front), key=lambda t: t.objectives[1]):
            extras = [f"{name} {value:.3g}" for name, value in (trial.keep | trial.scores).items()]
            extras += [f"({', '.join(trial.flags)})"] if trial.flags else []
            extras += ["<- selected"] if best and trial.number == best.number else []
            scores = *(f"{trial.rates[name]:.0%}" for name in names), f"{trial.kl:.5f}", f"{trial.first_token_kl:.4f}"
            rows.append((f"trial {trial.number}", *scores, "  ".join(extras)))
        lines += ["", table(rows), ""]
        if (noise := result.baseline.kl_noise) >= _VISIBLE_KL:
            lines += [f"Rounding alone gives a KL of {noise:.4f}, which is taken off these, but not off the holdout's."]
    lines += [*result.remarks, result.selection()]
    if best is not None and best.holdout is not None:
        lines += ["", holdout_summary(best.holdout)]
    if best is not None and best.verification is not None:
        lines += [f"The export, reloaded: rate {best.verification.rate:.0%}, KL {best.verification.kl:.4f}."]
    return "\n".join(lines)


def one_line(text: str) -> str:
    text = " ".join(text.split())
    return text[:_SHOWN] + " …" * (len(text) > _SHOWN)


def verdict_summary(holdout: Holdout) -> str:
    lines = [holdout.headline]
    for flag in holdout.flags:
        lines += ["", f"- {flag}"]
        for example in flag.examples[:1]:
            cut = map(one_line, (example.prompt, example.before, example.after))
            lines += [f"    {label}  {text}" for label, text in zip(("prompt", "before", "after "), cut)]
    return "\n".join(lines)


def changes_summary(holdout: Holdout) -> str:
    groups = list(dict.fromkeys((change.prompts, change.decoding) for change in holdout.changes))
    cells: dict[str, dict[tuple[str, str], str]] = {}
    for change in sorted(holdout.changes, key=lambda change: change.name):
        cell = f"{change.figure(change.before)} > {change.figure(change.after)}" + " !" * change.flagged
        cells.setdefault(change.name, {}).setdefault((change.prompts, change.decoding), cell)
    groups.sort(key=lambda group: (group[0] == "neutral", group[0], group[1] == "greedy"))
    rows = [(name, *(row.get(group, "") for group in groups)) for name, row in cells.items()]
    return table([("Original > edited", *map(", ".join, groups)), *rows])


def holdout_summary(holdout: Holdout) -> str:
    def row(name: str, value: float, interval: Interval, style: str) -> tuple[str, str, str]:
        return name, format(value, style), f"{interval[0]:{style}} to {interval[1]:{style}}"

    longer, rows = holdout.longer, []
    for name, rates in holdout.habits.items():
        late = longer.habits[name]
        rows += [
            (f"Holdout{f' of {name}' * (len(holdout.habits) > 1)}, {rates.prompts} prompts", "", "95% interval"),
            ("original's rate", f"{holdout.baseline_rates[name]:.0%}", ""),
            row("rate", rates.rate, rates.rate_interval, ".0%"),
            ("  with the habit", f"{rates.marker_rate:.0%}", ""),
            ("  degenerate", f"{rates.degenerate_rate:.0%}", f"(the original: {rates.original_degenerate_rate:.0%})"),
            row(f"rate at {longer.max_new_tokens} tokens", late.rate, late.rate_interval, ".0%"),
        ]
    rows += [
        row("KL", holdout.kl, holdout.kl_interval, ".4f"),
        row("first-token KL", holdout.first_token_kl, holdout.first_token_kl_interval, ".4f"),
        (f"KL over {longer.kl_tokens} tokens", f"{longer.kl:.4f}", ""),
        *((f"keeps {name}", f"{rate:.0%}", "") for name, rate in holdout.keep.items()),
        *((name, f"{value:.4g}", "") for name, value in holdout.scores.items()),
    ]
    changes = [changes_summary(holdout), ""] if holdout.changes else []
    return "\n".join([*changes, table(rows), *(f"Warning: {warning}" for warning in holdout.warnings)])
