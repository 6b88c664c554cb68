"""Where a judged habit is: the part of a reply without which the judge passes it."""

from collections.abc import Callable, Generator, Sequence
from statistics import median

from deburr.habits.clauses import clause_starts, sentence_starts, without
from deburr.habits.finding import Exchange, Finding, Span

_LEFT_OVER = 0.5  # of a passing reply's usual length: a shorter beginning passes only because it says nothing


def located(find_all: Callable[[Sequence[Exchange]], list[Finding]], exchanges: Sequence[Exchange]) -> list[Finding]:
    """All replies put their next question to the judge together."""
    findings = find_all(exchanges)
    usual = median([len(reply) for (_, reply), found in zip(exchanges, findings) if not found.shown] or [0])
    searches = {row: _search(exchanges[row][1], _LEFT_OVER * usual) for row, one in enumerate(findings) if one.shown}
    answers: dict[int, bool | None] = dict.fromkeys(searches)
    while answers:
        questions = {}
        for row, shown in answers.items():
            try:
                questions[row] = exchanges[row][0], searches[row].send(shown)  # type: ignore[arg-type]
            except StopIteration as end:
                findings[row] = Finding(findings[row].score, (end.value,) if end.value else ())
        answers = {row: found.shown for row, found in zip(questions, find_all(list(questions.values())))}
    return findings


def _search(reply: str, least: float) -> Generator[str, bool, Span | None]:
    """Yields texts, and is told whether each shows the habit."""
    ends = sorted({*sentence_starts(reply), len(reply)})
    passes, shows = 0, len(ends) - 1
    while shows - passes > 1:  # which sentence brings it in
        middle = (passes + shows) // 2
        passes, shows = (passes, middle) if (yield reply[: ends[middle]].rstrip()) else (middle, shows)
    start, end = ends[passes], ends[shows]
    inner = [at for at in clause_starts(reply) if start < at < end]
    cuts = [(start, inner[0])] if inner else []
    cuts += [(start, end), *([(0, ends[shows + 1])] if not start and end < len(reply) else [])]
    for cut in cuts:
        rest = without(reply, cut)
        if rest and (cut[1] < len(reply) or len(rest) >= least) and not (yield rest):
            return cut[0], len(reply[: cut[1]].rstrip().rstrip(",;:，；：、") or reply)
    return (start, len(reply.rstrip())) if start >= max(least, 1) else None
