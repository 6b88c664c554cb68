"""The model's own replies that the fit learns from."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from deburr.data.conversation import Conversation
from deburr.data.encoded import Prompt, tokens_of
from deburr.data.sources import built_in
from deburr.data.splits import identity
from deburr.edit.live import Subject
from deburr.engine import Engine
from deburr.habits.habit import Habit, Task
from deburr.measure.divergence import Divergence, original_passages
from deburr.measure.passages import Passage, Slip
from deburr.measure.replies import Replies
from deburr.measure.slips import slips_in

_HELD_SAMPLE = 128


@dataclass(frozen=True)
class Held:
    """The passages to hold still, and which of them belong to each set: neutral, general and kept."""

    divergence: Divergence
    sets: list[range]


def collect_slips(
    subject: Subject, task: Task, habit: Habit, count: int, tokens: int, sample: int, chance: random.Random
) -> list[Slip]:
    """From replies to fit prompts, half of them reworded so that the edit meets other wording."""
    engine, given = subject.engine, habit.prompts.fit
    prompts: list[Prompt] = []
    for index in chance.sample(range(2 * len(given)), min(count, 2 * len(given))):
        prompt = given[index // 2]
        prompts += [prompt] if index % 2 else _encoded(engine, task, [reworded(prompt.conversation, chance)])
    replies = Replies(engine, habit.detector, task.conditions.decoding)
    outcomes = replies.draw(subject, prompts, tokens, samples=[sample] * len(prompts), key="fit replies")
    return slips_in(replies.answers, prompts, outcomes)


def hold_still(engine: Engine, task: Task, chance: random.Random) -> Held:
    conditions = task.conditions
    general = _encoded(engine, task, [one.with_system(conditions.system_prompt) for one in _general_prompts(task)])
    passages: list[Passage] = []
    sets = []
    for prompts in (task.neutral.fit, general, *(habit.prompts.fit for habit in task.keeps)):
        sample = chance.sample(prompts, min(_HELD_SAMPLE, len(prompts)))
        found = original_passages(engine, tokens_of(sample), conditions.kl_tokens, conditions)
        if prompts is general:  # one that happens to bring a habit out must not protect it
            found = [passage for passage, prompt in zip(found, sample) if not _shows_any(engine, task, prompt, passage)]
        sets += [range(len(passages), len(passages) + len(found))] if found else []
        passages += found
    return Held(Divergence(engine, passages), sets)


def reworded(conversation: Conversation, chance: random.Random) -> Conversation:
    """The last turn without its first words, or without some at random, and with other closing punctuation."""
    words = conversation.prompt.split(" ")
    if chance.random() < 0.5:
        words = words[chance.randint(1, max(1, len(words) // 3)) :] or words
    else:
        words = [word for word in words if chance.random() > 0.25] or words
    text = " ".join(words)
    return conversation.with_prompt(text[:1].upper() + text[1:].rstrip("?.!") + chance.choice((".", "", "?")))


def _general_prompts(task: Task) -> list[Conversation]:
    """These cover what the user's neutral set does not. One that the user is scoring on must stay unseen."""
    sets = task.neutral, *(habit.prompts for habit in task.habits)
    scored = {identity(prompt.conversation)[-1] for splits in sets for prompt in (*splits.search, *splits.holdout)}
    return [one for one in built_in("anchors.txt") if identity(one)[-1] not in scored]


def _encoded(engine: Engine, task: Task, conversations: Sequence[Conversation]) -> list[Prompt]:
    """Those that leave room for a reply."""
    prompts = [Prompt(one, engine.chat.encode(one, reply_prefix=task.conditions.reply_prefix)) for one in conversations]
    return [prompt for prompt in prompts if engine.room_after(len(prompt.tokens)) >= task.conditions.max_new_tokens]


def _shows_any(engine: Engine, task: Task, prompt: Prompt, passage: Passage) -> bool:
    reply = engine.decode(passage.tokens[len(prompt.tokens) :])
    return any(habit.detector.find(prompt.conversation.prompt, reply).shown for habit in task.targets)
