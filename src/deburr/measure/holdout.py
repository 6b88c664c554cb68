"""A model's scores on prompts that nothing was fitted to or chosen by, with longer replies and a verdict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from deburr.changes import Example
from deburr.config import set_name
from deburr.data.encoded import Prompt, tokens_of
from deburr.edit.live import Subject
from deburr.engine import Engine, Reply
from deburr.habits.habit import Habit, Task
from deburr.measure.comparison import Comparison
from deburr.measure.divergence import Divergence
from deburr.measure.evaluation import Evaluation, Outcomes, mean_kl
from deburr.measure.intervals import standard_errors_above
from deburr.measure.passages import Answer, Asking
from deburr.measure.replies import MARKED, Outcome, judged, rates, with_copies_failed
from deburr.measure.scorers import Scorer
from deburr.measure.verdict import compare_holdouts
from deburr.results import Holdout, Longer, Scores, Trial, by_habit

_LONGER_REPLIES, _LONGER_KL = 2, 4
_TARGET_EXAMPLES, _NEUTRAL_EXAMPLES = 8, 4
_CLEAR_GAP = 1.645  # standard errors: one-sided, 95%


def score_holdout(
    original: Engine,
    subject: Subject,
    task: Task,
    asking: Mapping[str, Asking],
    scorers: Sequence[Scorer] = (),
    searched: Trial | None = None,
) -> Holdout:
    evaluation, conditions = Evaluation(original, task, "holdout", scorers), task.conditions
    longest = max(len(prompt.tokens) for habit in task.targets for prompt in habit.prompts.holdout)
    limit = min(_LONGER_REPLIES * conditions.max_new_tokens, original.room_after(longest))
    short, long = {}, {}
    for habit in task.targets:
        short[habit.name], long[habit.name] = _at_two_lengths(evaluation, subject, habit, limit)
    passages = evaluation.neutral_passages(_LONGER_KL * conditions.kl_tokens)
    longer_kl = Divergence(original, passages, reused=False).measure(subject)
    divergences = [row[: conditions.kl_tokens] for row in longer_kl]
    scores = evaluation.scores(subject, short, divergences, evaluation.keep_rates(subject))
    longer = Longer(
        **by_habit({name: rates(found) for name, found in long.items()}),
        max_new_tokens=limit,
        kl=mean_kl(longer_kl),
        kl_tokens=max(map(len, longer_kl)),
    )
    comparisons, changes = compare_holdouts(Subject(original), subject, task, asking)
    as_studied = {one.prompts: one for one in comparisons if one.sampled != conditions.decoding.greedy}
    before = {habit.name: _judged(habit, as_studied[set_name(habit.name)].before) for habit in task.targets}
    baseline_rates = {name: rates(found).rate for name, found in before.items()}
    return Holdout(
        verdict="review" if any(change.flagged for change in changes) else "clean",
        changes=changes,
        **dict(scores),
        baseline_rate=baseline_rates[max(scores.habits, key=lambda name: scores.habits[name].rate)],
        baseline_rates=baseline_rates,
        longer=longer,
        examples=_examples(task, as_studied, before, short),
        warnings=list(_warnings(task, scores, longer, searched)),
    )


def _at_two_lengths(
    evaluation: Evaluation, subject: Subject, habit: Habit, limit: int
) -> tuple[list[Outcome], list[Outcome]]:
    """The longer replies show a marker that was only put off, and a loop that starts late."""
    replies, prompts, usual = evaluation.replies_of(habit), habit.prompts.holdout, evaluation.conditions.max_new_tokens
    long = replies.draw(subject, prompts, limit, bool(evaluation.scorers), key="longer replies")

    def cut(prompt: Prompt, outcome: Outcome) -> Outcome:
        tokens = outcome.reply.tokens[:usual]
        shorter = Reply(tokens, evaluation.original.decode(tokens), "length")
        return outcome if len(tokens) < usual else replies.judge(prompt, shorter)

    short = with_copies_failed(tokens_of(prompts), list(map(cut, prompts, long)))
    short = evaluation.checked_for_nonsense(habit, short)
    return short, [
        replace(late, failure=late.failure or (None if early.failure == "empty" else early.failure))
        for early, late in zip(short, long)
    ]


def _judged(habit: Habit, answers: Sequence[Answer]) -> list[Outcome]:
    prompts = habit.prompts.holdout
    outcomes = [judged(habit.detector, p, Reply([], one.text, ""), one.text) for p, one in zip(prompts, answers)]
    return with_copies_failed(tokens_of(prompts), outcomes)


def _examples(task: Task, pairs: Mapping[str, Comparison], before: Outcomes, after: Outcomes) -> list[Example]:
    def example(name: str, row: int, failure: str | None) -> Example:
        one = pairs[name]
        texts = {"prompt": one.conversations[row].prompt, "before": one.before[row].text, "after": one.after[row].text}
        return Example(**texts, failure=failure, neutral=name == "neutral")

    examples = []
    for name, outcomes in before.items():
        rows = sorted((outcome.failure != MARKED, row) for row, outcome in enumerate(outcomes))[:_TARGET_EXAMPLES]
        examples += [example(set_name(name), row, after[name][row].failure) for _, row in rows]
    return examples + [example("neutral", row, None) for row in range(len(task.neutral.holdout[:_NEUTRAL_EXAMPLES]))]


def _warnings(task: Task, scores: Scores, longer: Longer, searched: Trial | None) -> Iterator[str]:
    for habit in task.targets:
        short, long = scores.habits[habit.name], longer.habits[habit.name]
        of = f" of {habit.name}" * (len(task.targets) > 1)
        rate = searched.rates.get(habit.name) if searched else None
        if (
            rate is not None
            and standard_errors_above(short.rate, short.prompts, rate, len(habit.prompts.search)) > _CLEAR_GAP
        ):
            yield f"The rate{of} is {short.rate:.0%} on the holdout but {rate:.0%} in the search."
        for what, early, late in (
            ("show the behaviour", short.marker_rate, long.marker_rate),
            ("are degenerate", short.degenerate_rate, long.degenerate_rate),
        ):
            if standard_errors_above(late, short.prompts, early, short.prompts) > _CLEAR_GAP:
                yield f"At {longer.max_new_tokens} tokens {late:.0%} of replies{of} {what}, up from {early:.0%}."
    if searched is not None and searched.kl is not None and scores.kl_interval[0] > 1.5 * searched.kl:
        yield f"KL is {scores.kl:.4f} on the holdout but {searched.kl:.4f} in the search."
    for habit in task.keeps:
        if scores.keep.get(habit.name, 1) < habit.goal:
            kept = scores.keep[habit.name]
            yield f"On the holdout, {habit.name} is kept in only {kept:.0%} of replies, under its min_rate."
