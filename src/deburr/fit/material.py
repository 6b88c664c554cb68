"""The prompts that the fit draws replies to, and the passages on which it holds the model still."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from deburr.data.conversation import Conversation
from deburr.data.encoded import Prompt, tokens_of
from deburr.data.sources import built_in
from deburr.data.splits import identity
from deburr.data.variety import elsewhere, reworded
from deburr.edit.live import Subject
from deburr.engine import Engine
from deburr.habits.clauses import sentence_starts
from deburr.habits.habit import Habit, Task
from deburr.measure.divergence import Divergence, original_passages
from deburr.measure.passages import Asking, Passage
from deburr.measure.replies import Replies
from deburr.measure.requests import asked_prompts, encoded
from deburr.measure.slips import slips_in

_HELD_SAMPLE, _VARIED_HELD_SAMPLE, _ASKED_SAMPLE = 128, 320, 240
_ASKED_TOKENS = 2
_EXCHANGES, _EXCHANGE_TOKENS = 24, 32


@dataclass(frozen=True)
class Held:
    """The passages to hold still, and which of them belong to each set."""

    divergence: Divergence
    sets: list[range]  # neutral, general and kept
    asked: dict[str, range]  # by habit


@dataclass(frozen=True)
class Material:
    engine: Engine
    task: Task
    seed: int

    def prompts(self, habit: Habit, count: int, chance: random.Random) -> list[Prompt]:
        """Of its fit prompts, some reworded so that the edit meets other wording."""
        given, prompts = habit.prompts.fit, list[Prompt]()
        if habit.keeps_meaning:
            chosen = (chance.choice(given).conversation for _ in range(min(count, 8 * len(given))))
            return self._varied([reworded(one, chance) if chance.random() < 0.3 else one for one in chosen], chance)
        for index in chance.sample(range(2 * len(given)), min(count, 2 * len(given))):
            prompt = given[index // 2]
            prompts += (
                [prompt] if index % 2 else encoded(self.engine, self.task, [reworded(prompt.conversation, chance)])
            )
        return prompts

    def held(self, asking: dict[str, Asking]) -> Held:
        task, conditions, chance = self.task, self.task.conditions, random.Random(f"{self.seed}:held")
        general = encoded(self.engine, task, [one.with_system(conditions.system_prompt) for one in self._general()])
        groups = []
        for prompts in (task.neutral.fit, general, *(habit.prompts.fit for habit in task.keeps)):
            if any(habit.keeps_meaning for habit in task.targets):
                thrice = [prompt.conversation for prompt in prompts] * 3
                sample = self._varied(chance.sample(thrice, min(_VARIED_HELD_SAMPLE, len(thrice))), chance)
            else:
                sample = chance.sample(prompts, min(_HELD_SAMPLE, len(prompts)))
            found = original_passages(self.engine, tokens_of(sample), conditions.kl_tokens, conditions)
            # A general prompt that happens to bring a habit out must not protect it.
            groups.append([one for one, p in zip(found, sample) if prompts is not general or not self._shows(p, one)])
        groups = list(filter(None, groups))
        asked = {h.name: self._asked_for(h, asking[h.name], chance) for h in task.targets if h.name in asking}
        passages: list[Passage] = []
        sets = []
        for group in (*groups, *asked.values()):
            sets.append(range(len(passages), len(passages) + len(group)))
            passages += group
        return Held(Divergence(self.engine, passages), sets[: len(groups)], dict(zip(asked, sets[len(groups) :])))

    def _asked_for(self, habit: Habit, asking: Asking, chance: random.Random) -> list[Passage]:
        """Where the habit begins in replies to prompts that ask for it."""
        task, replies = self.task, Replies(self.engine, habit.detector, self.task.conditions.decoding)
        about = [
            *chance.choices(habit.prompts.fit, k=_ASKED_SAMPLE),
            *chance.choices(task.neutral.fit, k=_ASKED_SAMPLE),
        ]
        asked = asked_prompts(self.engine, task, asking, about, _ASKED_SAMPLE, chance)
        prompts = self._varied([prompt.conversation for prompt in asked], chance)
        outcomes = replies.draw(Subject(self.engine), prompts, task.conditions.max_new_tokens, key="fit replies")
        return [
            slip.passage.shortened(_ASKED_TOKENS) for slip in slips_in(replies.answers, prompts, outcomes, lead_in=0)
        ]

    def _varied(self, conversations: Sequence[Conversation], chance: random.Random) -> list[Prompt]:
        return encoded(self.engine, self.task, [elsewhere(one, self._exchanges, chance) for one in conversations])

    @cached_property
    def _exchanges(self) -> list[tuple[str, str]]:
        """Neutral prompts with the whole sentences that the original begins its answer with."""
        prompts, conditions = self.task.neutral.fit[:_EXCHANGES], self.task.conditions
        replies = Replies(self.engine, self.task.targets[0].detector, conditions.decoding)
        tokens = min(_EXCHANGE_TOKENS, conditions.max_new_tokens)
        answers = (one.answer for one in replies.draw(Subject(self.engine), prompts, tokens, key="fit replies"))
        starts = (answer[: sentence_starts(answer)[-1]].strip() for answer in answers)
        return [(prompt.conversation.prompt, start) for prompt, start in zip(prompts, starts) if start]

    def _general(self) -> list[Conversation]:
        """These cover what the user's neutral set does not. One that the user is scoring on must stay unseen."""
        sets = self.task.neutral, *(habit.prompts for habit in self.task.habits)
        scored = {identity(prompt.conversation)[-1] for splits in sets for prompt in (*splits.search, *splits.holdout)}
        return [one for one in built_in("anchors.txt") if identity(one)[-1] not in scored]

    def _shows(self, prompt: Prompt, passage: Passage) -> bool:
        reply = self.engine.decode(passage.tokens[len(prompt.tokens) :])
        return any(habit.detector.find(prompt.conversation.prompt, reply).shown for habit in self.task.targets)
