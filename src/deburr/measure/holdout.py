"""A model's scores on prompts that nothing was fitted to or chosen by, with longer replies and a verdict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from deburr.changes import Example, verdict_on
from deburr.config import set_name
from deburr.data.encoded import tokens_of
from deburr.edit.live import Subject
from deburr.engine import Engine, Reply
from deburr.habits.habit import Habit, Task
from deburr.measure.answers import Answers
from deburr.measure.comparison import Comparison
from deburr.measure.divergence import Divergence
from deburr.measure.evaluation import Evaluation, Outcomes, mean_kl
from deburr.measure.intervals import standard_errors_above
from deburr.measure.passages import Answer, Asking
from deburr.measure.replies import Outcome, exchanges, flaws_in, rates, with_copies_failed
from deburr.measure.scorers import Scorer
from deburr.measure.verdict import Jury
from deburr.results import Holdout, Longer, Scores, Trial, by_habit

_LONGER_REPLIES, _LONGER_KL = 2, 4
_TARGET_EXAMPLES, _NEUTRAL_EXAMPLES = 8, 4
_CLEAR_GAP = 1.645  # standard errors: one-sided, 95%


class Examiner:
    """The original's side is drawn once, for any number of edits."""

    def __init__(
        self, original: Engine, task: Task, asking: Mapping[str, Asking], scorers: Sequence[Scorer] = ()
    ) -> None:
        self._original, self._task = original, task
        self._evaluation, self._jury = Evaluation(original, task, "holdout", scorers), Jury(original, task, asking)

    def score(self, subject: Subject, searched: Trial | None = None, kl_noise: float = 0.0) -> Holdout:
        task, evaluation, conditions = self._task, self._evaluation, self._task.conditions
        (own, own_long), short, long = self._own, {}, {}
        for habit in task.targets:
            short[habit.name], long[habit.name] = self._judged(subject, habit)
        drawn = {set_name(name): (own[name], [one.compared for one in found]) for name, found in short.items()}
        comparisons, changes = self._jury.compare(subject, drawn)
        as_studied = {one.prompts: one for one in comparisons if one.sampled != conditions.decoding.greedy}
        own_flaws = {name: flaws_in(answers) for name, answers in own.items()}
        longer_kl = self._divergence.measure(subject)
        divergences = [row[: conditions.kl_tokens] for row in longer_kl]
        scores = evaluation.scores(subject, short, own_flaws, divergences, evaluation.keep_rates(subject))
        longer = Longer(
            **by_habit({name: rates(found, flaws_in(own_long[name])) for name, found in long.items()}),
            max_new_tokens=self._limit,
            kl=mean_kl(longer_kl),
            kl_tokens=max(map(len, longer_kl)),
        )
        asked = {h.name: exchanges(h.prompts.holdout, (one.text for one in own[h.name])) for h in task.targets}
        shown = {h.name: [found.shown for found in h.detector.find_all(asked[h.name])] for h in task.targets}
        baseline_rates = {name: sum(found) / len(found) for name, found in shown.items()}
        return Holdout(
            verdict=verdict_on(changes),
            changes=changes,
            **dict(scores),
            baseline_rate=baseline_rates[max(scores.habits, key=lambda name: scores.habits[name].rate)],
            baseline_rates=baseline_rates,
            longer=longer,
            examples=_examples(task, as_studied, shown, short),
            warnings=list(_warnings(task, scores, longer, searched, kl_noise)),
        )

    @cached_property
    def _divergence(self) -> Divergence:
        passages = self._evaluation.neutral_passages(_LONGER_KL * self._task.conditions.kl_tokens)
        return Divergence(self._original, passages, reused=False)

    @cached_property
    def _limit(self) -> int:
        longest = max(len(prompt.tokens) for habit in self._task.targets for prompt in habit.prompts.holdout)
        return min(_LONGER_REPLIES * self._task.conditions.max_new_tokens, self._original.room_after(longest))

    @cached_property
    def _own(self) -> tuple[dict[str, list[Answer]], dict[str, list[Answer]]]:
        """The original's answers by habit, at the usual length and at the longer one."""
        short, long, whole = {}, {}, Answers(self._original).whole
        for habit in self._task.targets:
            drawn, prompts = self._at_two_lengths(Subject(self._original), habit), tokens_of(habit.prompts.holdout)
            short[habit.name], long[habit.name] = (list(map(whole, prompts, some, strict=True)) for some in drawn)
        return short, long

    def _at_two_lengths(self, subject: Subject, habit: Habit) -> tuple[list[Reply], list[Reply]]:
        """The longer replies show a marker that was only put off, and a loop that starts late."""
        usual, decoding = self._task.conditions.max_new_tokens, self._task.conditions.decoding
        long = subject.generate(tokens_of(habit.prompts.holdout), self._limit, decoding, key="longer replies")

        def cut(reply: Reply) -> Reply:
            tokens = reply.tokens[:usual]
            return reply if len(tokens) < usual else Reply(tokens, self._original.decode(tokens), "length")

        return list(map(cut, long)), long

    def _judged(self, subject: Subject, habit: Habit) -> tuple[list[Outcome], list[Outcome]]:
        judge, prompts = self._evaluation.replies_of(habit).judge, habit.prompts.holdout
        short, long = (judge(prompts, replies) for replies in self._at_two_lengths(subject, habit))
        short = self._evaluation.checked_for_nonsense(habit, with_copies_failed(tokens_of(prompts), short))
        return short, [
            replace(late, failure=late.failure or (None if early.failure == "empty" else early.failure))
            for early, late in zip(short, long)
        ]


def _examples(
    task: Task, pairs: Mapping[str, Comparison], shown: Mapping[str, Sequence[bool]], after: Outcomes
) -> list[Example]:
    examples = []
    for name, found in shown.items():
        rows = sorted(range(len(found)), key=lambda row: not found[row])[:_TARGET_EXAMPLES]
        examples += [pairs[set_name(name)].example(row, after[name][row].failure) for row in rows]
    return examples + [pairs["neutral"].example(row) for row in range(len(task.neutral.holdout[:_NEUTRAL_EXAMPLES]))]


def _warnings(task: Task, scores: Scores, longer: Longer, searched: Trial | None, kl_noise: float) -> Iterator[str]:
    for habit in task.targets:
        short, long = scores.habits[habit.name], longer.habits[habit.name]
        of = f" of {habit.name}" * (len(task.targets) > 1)
        rate = searched.rates.get(habit.name) if searched else None
        if (
            rate is not None
            and standard_errors_above(short.rate, short.prompts, rate, len(habit.prompts.search)) > _CLEAR_GAP
        ):
            yield f"The rate{of} is {short.rate:.0%} on the holdout but {rate:.0%} in the search."
        own = long.original_degenerate_rate
        for what, early, late, anyway, aside in (
            ("show the behaviour", short.marker_rate, long.marker_rate, 0.0, ""),
            ("are degenerate", short.degenerate_rate, long.degenerate_rate, own, f" (the original: {own:.0%})"),
        ):
            if standard_errors_above(late, short.prompts, max(early, anyway), short.prompts) > _CLEAR_GAP:
                yield f"At {longer.max_new_tokens} tokens {late:.0%} of replies{of} {what}{aside}, up from {early:.0%}."
    if searched is not None and searched.kl is not None and scores.kl_interval[0] > 1.5 * (searched.kl + kl_noise):
        yield f"KL is {scores.kl:.4f} on the holdout but {searched.kl + kl_noise:.4f} in the search, with rounding."
    for habit in task.keeps:
        if scores.keep.get(habit.name, 1) < habit.goal:
            kept = scores.keep[habit.name]
            yield f"On the holdout, {habit.name} is kept in only {kept:.0%} of replies, under its min_rate."
