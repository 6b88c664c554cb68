"""The word, clause and sentence around a span, and a text without them. Punctuation is all that is looked at."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache

from deburr.habits.finding import Span

_SENTENCE_END = r"[.!?…]+[\"'”’)\]*]*(?=\s|$)|[。！？]+|\n"
_SENTENCE = re.compile(_SENTENCE_END)
_CLAUSE = re.compile(rf"{_SENTENCE_END}|[,;:][\"”*]*(?=\s|$)|[—，；：、]| [-–] ")
_REST_OF_WORD, _NEXT_WORD = re.compile(r"[A-Za-zÀ-ɏͰ-ӿ'’-]*"), re.compile(r" *[^\W\d]+,?(?= )")
_LEADING_WORDS, _INNER_WORDS = 9, 3  # that a cut may take beside the marked ones


def sentence_starts(text: str) -> list[int]:
    """With the text's end, if a sentence ends there."""
    return sorted({0, *(_skip_space(text, match.end()) for match in _SENTENCE.finditer(text))})


def clause_starts(text: str) -> list[int]:
    return [_skip_space(text, match.end()) for match in _CLAUSE.finditer(text)]


def closes_sentence(text: str, span: Span) -> bool:
    start, end = _trimmed(text, span)
    return any(start < match.end() <= end for match in _SENTENCE.finditer(text))


def cuts_around(text: str, span: Span) -> list[Span]:
    """Ways to take the span out, from the word alone to a closing of three sentences. A joining word may go with it."""
    start, end = _trimmed(text, span)
    word_end = _past(_REST_OF_WORD, text, end) if text[end - 1].isalpha() else end
    clause_start, clause_end = _around(_CLAUSE, text, start, end)
    sentence_start, sentence_end = _around(_SENTENCE, text, start, end)
    cuts = [(sentence_start, sentence_end)]
    if not closes_sentence(text, span):  # or the rest would be left hanging
        cuts += [(start, word_end), (start, _past(_NEXT_WORD, text, word_end))]
    if clause_end < sentence_end:
        cuts += [(clause_start, clause_end), (clause_start, _past(_NEXT_WORD, text, clause_end))]
    elif clause_start > sentence_start:  # the last clause leaves its full stop behind
        cuts += [(len(text[:clause_start].rstrip(" ,;:—，；：、-–")), len(text[:clause_end].rstrip(".!?…。！？")))]
    if sentence_start and not text[sentence_end:].strip():  # a closing may take several sentences
        cuts += [(before, sentence_end) for before in sentence_starts(text) if 0 < before < sentence_start][-2:]
    # A long clause says more than the habit, and one from inside a sentence may hold its verb.
    limits = {begin: _LEADING_WORDS if begin == sentence_start else _INNER_WORDS for begin, _ in cuts}
    marked, closing = len(text[start:end].split()), closes_sentence(text, span)
    return [
        cut for cut in dict.fromkeys(cuts) if closing or len(text[cut[0] : cut[1]].split()) - marked <= limits[cut[0]]
    ]


def without(text: str, cut: Span) -> str:
    left, right = text[: cut[0]], text[cut[1] :].lstrip(" ")
    if not right.strip():
        return left.rstrip()
    if cut[0] in sentence_starts(text):
        right = right.lstrip()
        return left + right[0].upper() + right[1:]
    if right[0] in ".,;:!?\n":
        return left.rstrip(" ") + right
    return left + " " * (text[cut[1]] == " " and not left.endswith(" ")) + right


def unmarked_pieces(text: str, spans: Sequence[Span]) -> Iterator[str]:
    """What is left of the text outside the spans' clauses, and the words that joined those to the rest."""
    at = 0
    for span in spans:
        start, end = _around(_CLAUSE, text, *_trimmed(text, span))
        yield text[at : _announced_from(text, start)]
        at = max(at, end if _SENTENCE.match(text, end - 1) else _past(_NEXT_WORD, text, end))
    yield text[at:]


def _announced_from(text: str, start: int) -> int:
    """A sentence that ends in a colon and a line break only announces what follows."""
    before = text[:start].rstrip()
    announces = before.endswith((":", "：")) and "\n" in text[len(before) : start]
    return _around(_SENTENCE, text, len(before) - 1, len(before))[0] if announces else start


def _trimmed(text: str, span: Span) -> Span:
    marked = text[span[0] : span[1]]
    start = span[1] - len(marked.lstrip())
    return (start, span[0] + len(marked.rstrip())) if marked.strip() else (span[0], max(span[1], span[0] + 1))


def _around(boundary: re.Pattern[str], text: str, start: int, end: int) -> Span:
    ends = _ends(boundary, text)
    before, after = bisect_right(ends, start), bisect_left(ends, end)
    first, last = ends[before - 1] if before else 0, ends[after] if after < len(ends) else len(text)
    return min(_skip_space(text, first), start), last


@lru_cache(maxsize=4)
def _ends(boundary: re.Pattern[str], text: str) -> list[int]:
    """One reply may have many spans."""
    return [match.end() for match in boundary.finditer(text)]


def _past(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _skip_space(text: str, at: int) -> int:
    return len(text) - len(text[at:].lstrip())
