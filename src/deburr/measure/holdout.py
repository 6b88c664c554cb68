"""A model's scores on prompts that nothing was fitted to or chosen by, with longer replies and examples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from deburr.data.encoded import Prompt, tokens_of
from deburr.edit.live import Subject
from deburr.engine import Engine, Reply
from deburr.habits.habit import Habit, Task
from deburr.measure.divergence import Divergence
from deburr.measure.evaluation import Evaluation, Outcomes, mean_kl
from deburr.measure.intervals import standard_errors_above
from deburr.measure.replies import MARKED, Outcome, rates, with_copies_failed
from deburr.measure.scorers import Scorer
from deburr.results import Example, Holdout, Longer, Scores, Trial, by_habit

_LONGER_REPLIES, _LONGER_KL = 2, 4
_TARGET_EXAMPLES, _NEUTRAL_EXAMPLES = 8, 4
_CLEAR_GAP = 1.645  # standard errors: one-sided, 95%


def score_holdout(
    original: Engine, subject: Subject, task: Task, scorers: Sequence[Scorer] = (), searched: Trial | None = None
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
    before = {habit.name: evaluation.draw(Subject(original), habit) for habit in task.targets}
    baseline_rates = {name: rates(found).rate for name, found in before.items()}
    return Holdout(
        **dict(scores),
        baseline_rate=baseline_rates[max(scores.habits, key=lambda name: scores.habits[name].rate)],
        baseline_rates=baseline_rates,
        longer=longer,
        examples=_examples(evaluation, subject, before, short),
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


def _examples(evaluation: Evaluation, subject: Subject, before: Outcomes, after: Outcomes) -> list[Example]:
    shown: list[tuple[Prompt, str | None]] = []
    for habit in evaluation.task.targets:
        order = sorted(range(len(before[habit.name])), key=lambda index: before[habit.name][index].failure != MARKED)  # noqa: B023
        shown += [(habit.prompts.holdout[i], after[habit.name][i].failure) for i in order[:_TARGET_EXAMPLES]]
    targets = len(shown)
    shown += [(prompt, None) for prompt in evaluation.task.neutral.holdout[:_NEUTRAL_EXAMPLES]]
    tokens = [prompt.tokens for prompt, _ in shown]
    pairs = zip(evaluation.answers(Subject(evaluation.original), tokens), evaluation.answers(subject, tokens))
    return [
        Example(prompt=prompt.conversation.prompt, before=old, after=new, failure=failure, neutral=row >= targets)
        for row, ((prompt, failure), (old, new)) in enumerate(zip(shown, pairs))
    ]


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
