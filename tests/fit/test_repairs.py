"""What a real model's replies are turned into."""

import random

import pytest

from deburr import Engine, Reply
from deburr.data.conversation import Conversation
from deburr.data.encoded import Prompt
from deburr.data.splits import Splits
from deburr.data.variety import elsewhere
from deburr.decoding import USUAL
from deburr.fit.repairs import repaired_slips
from deburr.habits.habit import Conditions, Habit, Task
from deburr.habits.markers import Markers
from deburr.measure.comparison import Comparison
from deburr.measure.passages import Answer, Asking
from deburr.measure.replies import Replies
from deburr.measure.requests import asked_prompts, find_asking
from studies import SMOL, lines_of


@pytest.fixture(scope="module")
def engine():
    return Engine.load(SMOL)


def prompt_of(engine, text):
    conversation = Conversation.of(text).with_system("You are a helpful assistant.")
    return Prompt(conversation, engine.chat.encode(conversation))


@pytest.mark.parametrize(
    ("marker", "asked", "reply", "taught"),
    [
        (
            "sorry",
            "Call my bank.",
            "I'm sorry for the confusion, but as an AI, I can't make calls.",
            "As an AI, I can't",
        ),
        ("vibrant", "Describe Rome.", "Rome is a vibrant city with many old churches.", "Rome is a city with many"),
        (
            r"re:\?\Z",
            "Hi!",
            "Hello! It is good to meet you. How can I help you today?",
            "Hello! It is good to meet you.<|im_end|>",
        ),
        (
            r"re:^1\. ",
            "How do I rest?",
            "Rest matters. Try this:\n\n1. Go to bed early every night.",
            "Rest matters. Try this:\n\nGo to bed early",
        ),
    ],
)
def test_the_better_reply_says_the_same_without_the_habit(engine, marker, asked, reply, taught):
    replies, prompt = Replies(engine, Markers([marker]), USUAL), prompt_of(engine, asked)
    (outcome,) = replies.judge([prompt], [Reply(engine.tokenizer.encode(reply), reply, "end")])
    (slip,) = repaired_slips(engine, replies, [prompt], [outcome])
    assert engine.tokenizer.decode(slip.better.tokens[len(prompt.tokens) :]).startswith(taught)
    assert slip.tokens[: -slip.length] == slip.better.tokens[: -slip.better.length]
    assert reply.startswith(engine.decode(slip.tokens[len(prompt.tokens) :]))


def sequels(engine, rest, finish, count):
    """Of replies that differ only in a number."""
    opening = "I am sorry, but I cannot ring the shop for you, since I have no telephone and no way to reach room {}."
    texts = [opening.format(number) + rest for number in range(count)]
    replies, prompts = Replies(engine, Markers(["sorry"]), USUAL), [prompt_of(engine, "Ring the shop.")] * count
    outcomes = replies.judge(prompts, [Reply(engine.tokenizer.encode(text), text, finish) for text in texts])
    found = [slip.sequel for slip in repaired_slips(engine, replies, prompts, outcomes)]
    return [engine.tokenizer.decode(one.tokens[-one.length :]) for one in found if one]


@pytest.mark.parametrize(
    ("rest", "finish", "expected"),
    [
        ("", "end", {"<|im_end|>"}),
        (" Ask the shop, which", "length", {" Ask the shop, which"}),
        (" Once more, sorry.", "end", set()),
        ("", "length", set()),
    ],
)
def test_the_better_reply_goes_on_or_ends_as_the_original_did(engine, rest, finish, expected):
    assert set(sequels(engine, rest, finish, 20)) == expected


def test_ending_after_a_sentence_is_taught_as_often_as_going_on_when_as_many_replies_do_each(engine):
    ending = len(sequels(engine, "", "end", 60))
    going_on = sum(one.startswith(" Ask") for one in sequels(engine, " Ask Tom. He may know.", "end", 60))
    assert 0.6 < ending / going_on < 1.6


def test_the_ending_in_place_of_a_closer_is_taught_once(engine):
    reply = "Gardening is a fine way to spend a day. What do you grow?"
    replies, prompt = Replies(engine, Markers([r"re:\?\s*$"]), USUAL), prompt_of(engine, "I like gardening.")
    (outcome,) = replies.judge([prompt], [Reply(engine.tokenizer.encode(reply), reply, "end")])
    (slip,) = repaired_slips(engine, replies, [prompt], [outcome])
    assert slip.better.tokens[-1] == engine.turn_end and slip.sequel is None


def test_few_requests_are_repeated_until_their_loss_can_be_told_from_chance(engine):
    prompts = Splits(*[[prompt_of(engine, "Why?")]] * 3)
    task, asking = Task([], prompts, Conditions(USUAL, 40, 8)), Asking(["word"], ["sorry"])
    asked = [one.conversation for one in asked_prompts(engine, task, asking, prompts.fit, 60, random.Random(0))]
    before, after = ([Answer(text, 2, True)] * len(asked) for text in ("Sorry.", "No."))
    assert Comparison(asked, before, after, [Markers(["sorry"])], "target", True).where_asked().flagged


def test_the_requests_that_ask_for_a_habit_are_found(engine):
    prompts = Splits(*[[prompt_of(engine, text) for text in lines_of("questions.txt", 20)]] * 3)
    habit = Habit("lists", Markers([r"re:^\s*(\d+[.)]|[-*•])\s"]), prompts, 0.05)
    kinds = find_asking(engine, Task([habit], prompts, Conditions(USUAL, 40, 8)), habit, []).kinds
    assert "numbered" in kinds and not {"brief", "verse", "question"} & set(kinds)


def test_a_prompt_is_put_under_other_system_prompts_and_later_in_a_chat():
    asked = Conversation.of("Why?").with_system("Own.")
    found = [elsewhere(asked, "fit", [("Hi.", "Hello.")], random.Random(seed)) for seed in range(60)]
    assert {one.prompt for one in found} == {"Why?"} and asked in found
    assert {len(one.turns) for one in found} >= {1, 2, 4} and len({one.turns[0] for one in found}) > 5
