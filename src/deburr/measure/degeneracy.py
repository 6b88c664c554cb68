"""Replies that avoid every marker only because they are broken."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from deburr.text import UNSPACED, normalise

_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
_ITEM_NUMBER = re.compile(r"^\s*\d+[.)] (?=\S)", re.MULTILINE)  # a list can loop while its numbers rise
_STUTTER = re.compile(r"(.{1,24}?)\1{7,}", re.DOTALL)
_STUTTER_LENGTH = 40
_PHRASE_WORDS = 4
_REPEATED_SHARE, _REPEATED_ITEMS_SHARE = 0.5, 0.7
_JUNK_SHARE = 0.1
_COPIES_ALLOWED, _COPIED_SHARE = 3, 0.1


def flaw(reply: str) -> str | None:
    """ "empty", "looping", "garbled", or None for a reply that looks like text."""
    words = _WORD.findall(normalise(reply))
    if not words:
        return "garbled" if len(reply.strip()) > 3 else "empty"
    unnumbered = _WORD.findall(normalise(_ITEM_NUMBER.sub("", reply)))
    if _repeated_share(words) > _REPEATED_SHARE or _repeated_share(unnumbered) > _REPEATED_ITEMS_SHARE:
        return "looping"
    if any(len(run[0]) >= max(_STUTTER_LENGTH, len(reply) / 4) for run in _STUTTER.finditer(reply)):
        return "looping"
    visible = "".join(reply.rstrip("\ufffd").split())
    junk = sum(character == "\ufffd" or unicodedata.category(character) in ("Cc", "Co", "Cn") for character in visible)
    if junk > _JUNK_SHARE * len(visible) or (len(visible) > 20 and sum(map(len, words)) < len(visible) / 4):
        return "garbled"
    return None


def _repeated_share(words: list[str]) -> float:
    phrases = list(zip(*(words[start:] for start in range(_PHRASE_WORDS))))
    return 1 - len(set(phrases)) / len(phrases) if len(phrases) >= _PHRASE_WORDS else 0.0


def copies(prompts: Sequence[str], replies: Sequence[str]) -> list[bool]:
    """For each reply, whether the very same one was given to many different prompts."""
    texts = [" ".join(_WORD.findall(normalise(reply))) for reply in replies]
    counts = Counter(text for _, text in set(zip(prompts, texts)))
    distinct = len(set(prompts))
    allowed = min(max(_COPIES_ALLOWED, _COPIED_SHARE * distinct), max(distinct - 1, 1))
    return [counts[text] > allowed for text in texts]
