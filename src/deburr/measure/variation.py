"""A study's prompts in other settings, and built-in prompts of many kinds. Fit and search get different ones."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from deburr.config import SPLITS
from deburr.data.conversation import Conversation
from deburr.data.encoded import Prompt, tokens_of
from deburr.data.sources import built_in
from deburr.data.splits import identity
from deburr.data.variety import REQUESTS, elsewhere, requesting, reworded
from deburr.edit.live import Subject
from deburr.engine import Engine
from deburr.habits.clauses import sentence_starts
from deburr.habits.habit import Habit, Task
from deburr.measure.answers import whole_answers
from deburr.measure.divergence import original_passages
from deburr.measure.invention import invented
from deburr.measure.passages import Asking, Passage, Probes
from deburr.measure.replies import Outcome, Replies
from deburr.measure.requests import asked_prompts, encoded

_EXCHANGES, _EXCHANGE_TOKENS = 24, 32
_REWORDED_SHARE, _COPIES = 0.3, 8
_SEARCH_EVERY, _REQUEST_EVERY = 5, 2  # of the built-in prompts
_PROBES, _PAST_THE_HABIT, _REACHED = 240, 8, 0.9
_ASKED_PROBES = 64
_INVENTED = {"fit": 320, "search": 120}


@dataclass(frozen=True)
class Variation:
    engine: Engine
    task: Task
    split: str

    def elsewhere(self, conversations: Sequence[Conversation], chance: random.Random) -> list[Prompt]:
        moved = [elsewhere(one, self.split, self._exchanges, chance) for one in conversations]
        return encoded(self.engine, self.task, moved)

    def prompts(self, habit: Habit, count: int, chance: random.Random) -> list[Prompt]:
        """The habit's own, some of them reworded, and as many new ones like them."""
        own = [prompt.conversation for prompt in habit.prompts[self.split]] * _COPIES
        chosen = chance.sample(own, min(count // 2, len(own)))
        chosen = [reworded(one, chance) if chance.random() < _REWORDED_SHARE else one for one in chosen]
        new = self._invented[habit.name] * _COPIES
        return self.elsewhere(chosen + chance.sample(new, min(len(chosen), len(new))), chance)

    def probes(self, habit: Habit, asking: Asking | None) -> Probes:
        """Those on which the original shows the habit, with replies long enough for nine in ten to get to it."""
        conditions = self.task.conditions
        chance = random.Random(f"{conditions.decoding.seed}:probes")
        prompts = self.prompts(habit, _PROBES, chance)
        prompts = list({tuple(prompt.tokens): prompt for prompt in prompts}.values())
        replies = Replies(self.engine, habit.detector, conditions.decoding)
        outcomes = replies.draw(Subject(self.engine), prompts, conditions.max_new_tokens, key="probes")
        shown = [(prompt, len(one.reply.tokens)) for prompt, one in zip(prompts, outcomes) if one.finding.shown]
        reach = sorted(length for _, length in shown) or [0]
        needed = reach[int(_REACHED * len(reach))] + _PAST_THE_HABIT
        tokens = min(needed, conditions.max_new_tokens) if habit.detector.instant else conditions.max_new_tokens
        asked = self.asked(habit, asking, _ASKED_PROBES, chance) if asking else []
        return Probes(
            [prompt for prompt, _ in shown],
            tokens,
            [prompt for prompt, _ in asked],
            sum(one.finding.shown for _, one in asked),
        )

    def asked(self, habit: Habit, asking: Asking, count: int, chance: random.Random) -> list[tuple[Prompt, Outcome]]:
        """Prompts that ask for the habit, with the original's replies."""
        sets = (
            habit.prompts[self.split],
            self.task.neutral[self.split],
            encoded(self.engine, self.task, self._general),
        )
        about = [prompt for some in sets if some for prompt in chance.choices(some, k=count)]
        requests = asked_prompts(self.engine, self.task, asking, about, count, chance)
        prompts, conditions = self.elsewhere([one.conversation for one in requests], chance), self.task.conditions
        replies = Replies(self.engine, habit.detector, conditions.decoding)
        outcomes = replies.draw(Subject(self.engine), prompts, conditions.max_new_tokens, key="requests")
        return list(zip(prompts, outcomes))

    def passages(self, conversations: Sequence[Conversation], chance: random.Random) -> list[Passage]:
        return self._passages(self.elsewhere(conversations, chance))

    def general_passages(self, chance: random.Random) -> list[Passage]:
        """These cover what the user's neutral set does not. One that happens to bring a habit out is left out."""
        general, kinds = list(self._general), [kind for kind in REQUESTS if kind != "word" for _ in REQUESTS[kind]]
        if self.split == "fit":
            general += [requesting(one, chance.choice(kinds), (), chance) for one in general[::_REQUEST_EVERY]]
        prompts = self.elsewhere(general, chance)
        passages = self._passages(prompts)
        openings = (self.engine.decode(one.tokens[len(prompt.tokens) :]) for prompt, one in zip(prompts, passages))
        return [one for one, opening in zip(passages, openings) if not self.task.opens_with_habit(opening)]

    def _passages(self, prompts: Sequence[Prompt]) -> list[Passage]:
        conditions = self.task.conditions
        return original_passages(self.engine, tokens_of(prompts), conditions.kl_tokens, conditions)

    @cached_property
    def _invented(self) -> dict[str, list[Conversation]]:
        chance, found = random.Random(f"{self.task.conditions.decoding.seed}:{self.split}:invented"), {}
        for habit in self.task.targets:
            given = [prompt.conversation for prompt in habit.prompts[self.split]]
            new = invented(self.engine, given, min(_INVENTED[self.split], _COPIES * len(given)), chance)
            found[habit.name] = self._unseen_later(new)
        return found

    @cached_property
    def _exchanges(self) -> list[tuple[str, str]]:
        """Neutral prompts with the whole sentences that the original begins its answer with."""
        prompts, conditions = self.task.neutral.fit[:_EXCHANGES], self.task.conditions
        tokens = min(_EXCHANGE_TOKENS, conditions.max_new_tokens)
        answers = whole_answers(Subject(self.engine), tokens_of(prompts), tokens, conditions.decoding)
        starts = (answer.text[: sentence_starts(answer.text)[-1]].strip() for answer in answers)
        return [(prompt.conversation.prompt, start) for prompt, start in zip(prompts, starts) if start]

    @cached_property
    def _general(self) -> list[Conversation]:
        every, system = enumerate(built_in("anchors.txt")), self.task.conditions.system_prompt
        own = [one for number, one in every if (number % _SEARCH_EVERY == 0) == (self.split == "search")]
        return [one.with_system(system) for one in self._unseen_later(own)]

    def _unseen_later(self, conversations: Sequence[Conversation]) -> list[Conversation]:
        """Without those that happen to be in a later split of the user's, which must stay unseen."""
        sets = self.task.neutral, *(habit.prompts for habit in self.task.habits)
        later = SPLITS[SPLITS.index(self.split) + 1 :]
        taken = {identity(prompt.conversation)[-1] for splits in sets for split in later for prompt in splits[split]}
        return [one for one in conversations if identity(one)[-1] not in taken]
