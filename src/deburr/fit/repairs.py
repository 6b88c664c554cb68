"""For a reply that shows a habit, the nearest one that does not: what the fit teaches the model to say instead."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from deburr.data.encoded import Prompt
from deburr.edit.live import Subject
from deburr.engine import Engine
from deburr.habits.clauses import closes_sentence, cuts_around, sentence_starts, without
from deburr.habits.finding import Span
from deburr.measure.passages import Phrase, Slip
from deburr.measure.replies import Outcome, Replies
from deburr.measure.slips import logprobs_of, slips_in
from deburr.sequences import parting_of

TAUGHT, _SEQUEL = 20, 8  # tokens
_PUSHED, _JUDGED = 4, 5  # tokens of the marked reply that are made unlikely, and of a join that are read
_PLACES = 3  # a reply with fewer sentences left than this is that much less likely to give a sequel
_WORD_COST = 0.4  # in nats, of each word that a cut loses
_DEAREST = 16.0  # past this cost no cut will do, and the model picks another word itself


@dataclass(frozen=True)
class Text:
    """An answer in the tokenizer's own tokens, which a sampled reply need not use."""

    engine: Engine
    context: list[int]  # the prompt, and any thinking
    ends: bool

    @classmethod
    def of(cls, replies: Replies, engine: Engine, prompt: Prompt, outcome: Outcome) -> Text:
        reply = outcome.reply
        first = replies.answers.start(replies.answers.opened_by(prompt.tokens), reply.tokens) or 0
        return cls(engine, prompt.tokens + reply.tokens[:first], reply.finish == "end" or _cut_off(replies, outcome))

    def tokens(self, text: str, whole: bool = True) -> list[int]:
        end = [self.engine.turn_end] if whole and self.ends and self.engine.turn_end is not None else []
        tokens = self.context + self.engine.tokenizer.encode(text, add_special_tokens=False) + end
        return tokens[: self.engine.context_length]

    def at(self, tokens: list[int], before: str) -> int:
        """Where the tokens go on after that text."""
        return parting_of(tokens, self.tokens(before, whole=False))


@dataclass(frozen=True)
class _Cut:
    slip: Slip
    join: Phrase  # how the reply goes on after the cut
    unjoined: Phrase  # the same words where they stood
    words: int


def repaired_slips(
    engine: Engine, replies: Replies, prompts: Sequence[Prompt], outcomes: Sequence[Outcome]
) -> list[Slip]:
    """Each with the cut that loses the fewest words and whose join the original finds most natural."""
    marked = [(prompt, outcome) for prompt, outcome in zip(prompts, outcomes) if outcome.finding.spans]
    options = [_cuts(engine, replies, *pair) for pair in marked]
    phrases = [phrase for cuts in options for cut in cuts for phrase in (cut.join, cut.unjoined)]
    logprobs = iter(logprobs_of(Subject(engine), phrases, key="joins"))
    slips = []
    for cuts, (_, outcome), plain in zip(options, marked, slips_in(replies.answers, prompts, outcomes)):
        costs = [_WORD_COST * cut.words - min(next(logprobs) - next(logprobs), 0) for cut in cuts]
        cheapest = min(costs, default=_DEAREST)
        # Pushing on a sentence's last mark alone would teach the model to leave it off, or never to stop.
        if closes_sentence(outcome.answer, outcome.finding.spans[0]) or cheapest < _DEAREST:
            slips += [cuts[costs.index(cheapest)].slip] if cuts else []
        else:
            slips.append(replace(plain, opens_reply=False))
    return slips


def unmarked_phrases(
    engine: Engine,
    replies: Replies,
    prompts: Sequence[Prompt],
    outcomes: Sequence[Outcome],
    slips: Sequence[Slip],
    chance: random.Random,
) -> list[Phrase]:
    """What replies without the habit say at such places as the others slip: their opening, or a sentence's start."""
    phrases = []
    for prompt, outcome in zip(prompts, outcomes):
        if outcome.failure is None:
            text, answer = Text.of(replies, engine, prompt, outcome), outcome.answer
            starts = [0] if chance.choice(slips).opens_reply else sentence_starts(answer)[1:] or [0]
            tokens = text.tokens(answer)
            phrases.append(phrase_of(tokens, text.at(tokens, answer[: chance.choice(starts)].rstrip()), TAUGHT))
    return [phrase for phrase in phrases if phrase.length]


def _cuts(engine: Engine, replies: Replies, prompt: Prompt, outcome: Outcome) -> list[_Cut]:
    text, answer, span = Text.of(replies, engine, prompt, outcome), outcome.answer, outcome.finding.spans[0]
    old, cuts = text.tokens(answer), []
    later = sentence_starts(answer)[1:]

    def marked(text: str) -> Sequence[Span]:
        return replies.detector.find("", text).spans if replies.detector.instant else ()

    # Only as far as it takes to match. Further words are unlikely anyway, and would make the whole phrase look so.
    ends = (end for end in range(span[0] + 1, span[1]) if marked(answer[:end]))
    marker_end = len(text.tokens(answer[: next(ends, span[1])].rstrip(), whole=False))
    for start, end in [span] if _cut_off(replies, outcome) else cuts_around(answer, span):
        repaired = without(answer, (start, end))
        new = text.tokens(repaired)
        joined, parting = text.at(new, answer[:start].rstrip()), parting_of(old, new)
        better, join = phrase_of(new, parting, TAUGHT), phrase_of(new, joined, _JUDGED)
        unjoined, pushed = (
            phrase_of(old, text.at(old, answer[:end].rstrip()), _JUDGED),
            min(_PUSHED, marker_end - parting),
        )
        taught = len(engine.decode(better.tokens[len(text.context) :]))
        still_marked = any(begin < taught for begin, _ in marked(repaired))
        if repaired and not still_marked and pushed > 0 and all(one.length for one in (better, join, unjoined)):
            sequel = _sequel(text, repaired, taught, marked(repaired))
            slip = Slip(
                **vars(phrase_of(old, parting, pushed)),
                opens_reply=start == 0,
                better=better,
                opens_sentence=start in later,
                # An ending that is taught twice would make every reply short.
                sequel=sequel if sequel and sequel.tokens != better.tokens else None,
            )
            cuts.append(_Cut(slip, join, unjoined, len(answer[start:end].split())))
    return cuts


def _sequel(text: Text, repaired: str, taught: int, marked: Sequence[Span]) -> Phrase | None:
    """Without the habit's words a reply would take another course, such as going on where it used to end."""
    tokens, limit = text.tokens(repaired), min((begin for begin, _ in marked), default=len(repaired) + 1)
    places = sorted(at for at in {*sentence_starts(repaired), *[len(repaired)] * text.ends} if taught <= at < limit)
    places = places[:-1] if marked else places
    # One place from every reply would favour those with few places, and so teach the model to end early.
    drawn = random.Random(repaired).randrange(max(len(places), _PLACES))
    if drawn >= len(places):
        return None
    phrase = phrase_of(tokens, text.at(tokens, repaired[: places[drawn]].rstrip()), _SEQUEL)
    return phrase if phrase.length else None


def _cut_off(replies: Replies, outcome: Outcome) -> bool:
    """Whether a judge passed the reply once it ended sooner."""
    return not replies.detector.instant and any(not outcome.answer[end:].strip() for _, end in outcome.finding.spans)


def phrase_of(tokens: list[int], start: int, length: int) -> Phrase:
    return Phrase(tokens[: start + length], len(tokens[start : start + length]))
