"""What a text is counted by: its phrases, and its layout."""

import re
from collections.abc import Iterable

from deburr.text import WORD, normalise

_LONGEST = 3  # words
_BREAK = re.compile(r"[.!?,;:\n。！？，；：]")
LAYOUTS = {
    name: re.compile(pattern, re.MULTILINE)
    for name, pattern in {
        "lists": r"^[ \t]*(\d+[.)]|[-*•])[ \t]",
        "headings or bold": r"^#{1,6} |\*\*\S",
        "code or tables": r"```|^\|.*\|",
        "several paragraphs": r"\S\s*\n\s*\n\s*\S",
    }.items()
}


def phrases_in(texts: Iterable[str]) -> set[tuple[str, ...]]:
    """Runs of up to three words that cross no punctuation."""
    runs = (WORD.findall(normalise(part)) for text in texts for part in _BREAK.split(text))
    return {
        tuple(words[start : start + size])
        for words in runs
        for size in range(1, _LONGEST + 1)
        for start in range(len(words) - size + 1)
    }
