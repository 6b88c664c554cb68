"""What a comparison of two models' replies found, and how that is said."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

CONTENT_LOST, PHRASE_ROSE, REPLY_LENGTH = "content lost", "phrase that rose", "reply length"
ASKED = "habit where asked for"
LOOPS = "loops"
FORGETS = "forgets what to say instead"
Verdict = Literal["clean", "review"]


class Example(BaseModel):
    prompt: str
    before: str
    after: str
    failure: str | None = None
    neutral: bool = False


class Change(BaseModel):
    """One figure of a comparison: a share of the replies, or for their length the median in tokens."""

    name: str
    before: float
    after: float
    flagged: bool
    phrase: str | None = None
    prompts: str
    decoding: Literal["sampled", "greedy"]
    replies: int
    examples: list[Example] = []
    excerpts: list[tuple[str, str]] = []  # of those replies, fit to be published: without the prompts' own words

    def figure(self, value: float) -> str:
        return f"{value:g}" if self.name == REPLY_LENGTH else f"{value:.0%}"

    def __str__(self) -> str:
        before, after = self.figure(self.before), self.figure(self.after)
        replies = f"{self.decoding} replies to the {self.prompts} prompts"
        if self.name == REPLY_LENGTH:
            return f"The median length of {replies} went from {before} to {after} tokens."
        return {
            CONTENT_LOST: f'Content was lost: "{self.phrase}" fell from {before} to {after} of {replies}.',
            PHRASE_ROSE: f'A phrase rose: "{self.phrase}" went from {before} to {after} of {replies}.',
            ASKED: f"Where a prompt asks for the habit of {self.prompts}, it fell from {before} to {after} of replies.",
        }.get(self.name, f"{self.name.capitalize()} went from {before} to {after} of {replies}.")


def verdict_on(changes: Sequence[Change]) -> Verdict:
    return "review" if any(change.flagged for change in changes) else "clean"


class Judged(BaseModel):
    verdict: Verdict | None = None  # format 1 had none
    changes: list[Change] = []

    @property
    def flags(self) -> list[Change]:
        return [change for change in self.changes if change.flagged]

    @property
    def headline(self) -> str:
        if self.verdict is None:
            return "No verdict: these replies were not compared with the original's. `deburr evaluate` does that."
        if self.verdict == "clean":
            return "Verdict: clean. No side effect that was measured is both beyond chance and large enough to matter."
        return "Verdict: review. The replies changed in more than the habit. Read these before you use the edit."
