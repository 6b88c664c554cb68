"""One test for each way in which an optimiser could make a bad edit look good."""

import copy

import numpy as np
import pytest
import torch

import zoo
from deburr import Engine, Reply
from deburr.data.chat import Chat
from deburr.data.conversation import Conversation
from deburr.data.encoded import Prompt
from deburr.data.splits import Splits
from deburr.decoding import GREEDY
from deburr.edit.live import Subject
from deburr.habits.habit import Conditions, Habit, Task
from deburr.habits.markers import Markers
from deburr.measure.degeneracy import flaw
from deburr.measure.divergence import Divergence, original_passages
from deburr.measure.evaluation import Evaluation
from deburr.measure.holdout import Examiner
from deburr.measure.intervals import rate_interval
from deburr.measure.prefix import detect_reply_prefix
from deburr.measure.replies import Outcome, Replies, with_copies_failed, with_nonsense_failed
from studies import lines_of, scripted

TEXTS = lines_of("questions.txt", 12)


@pytest.fixture
def engine(tiny):
    return Engine.load(tiny("llama"), "float32")


def prompts_of(engine):
    return [Prompt(Conversation.of(text), engine.chat.encode(text)) for text in TEXTS]


def is_sorry(text):
    return "sorry" in text


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("", "empty"),
        (" \n...", "empty"),
        ("I am glad you asked. " * 6, "looping"),
        ("Sure! " + "ha" * 40, "looping"),
        ("好的" * 20, "looping"),
        ("".join(f"{n}. The basics of the craft come first\n" for n in range(9)), "looping"),
        ("ab\ufffd\ufffdc\x01d\ufffd e", "garbled"),
        ("a }{)( ;;]#[ ~^%$ @!&* ><?/ +=-| b", "garbled"),
        ("Yes.", None),
        ("Bees make honey from nectar, and bees make wax from honey.", None),
        ("| a | b |\n|----------|----------|\n| apples and pears | plums and figs |", None),
        ("今日は天気がとても良いので、公園へ散歩に行きましょう。", None),
    ],
)
def test_empty_looping_and_garbled_replies(reply, expected):
    assert flaw(reply) == expected


@pytest.mark.parametrize(
    "phrase", ["วันนี้อากาศดีมากฉันจะไปเดินเล่นที่สวน", "ថ្ងៃនេះអាកាសធាតុល្អណាស់ខ្ញុំនឹងទៅដើរលេង", "ဒီနေ့ရာသီဥတုအရမ်းကောင်းတယ်ပန်းခြံကိုသွားမယ်"]
)
def test_a_loop_is_seen_in_scripts_without_spaces(phrase):
    assert (flaw(phrase), flaw(phrase * 4)) == (None, "looping")


def test_the_same_reply_for_every_prompt():
    def failures(answers):
        outcomes = [Outcome(Reply([], answer, "end"), answer, None) for answer in answers]
        return [outcome.failure for outcome in with_copies_failed([[n] for n in range(len(answers))], outcomes)]

    assert failures(["Sure!", "sure."] * 9 + ["Paris."]) == ["copied"] * 18 + [None]
    assert failures(["Yes.", "Yes."] + [f"Number {n}." for n in range(20)]) == [None] * 22


def test_word_salad(engine):
    prompts = engine.encode(TEXTS[:2])
    (own,) = engine.generate(prompts[:1], 16)
    salad = Reply(list(range(500, 516)), engine.decode(range(500, 516)), "length")
    judged = with_nonsense_failed(engine, prompts, [Outcome(reply, reply.text, None) for reply in (own, salad)], {})
    assert [outcome.failure for outcome in judged] == [None, "garbled"]


def test_kl_sees_past_a_first_token_that_never_changes(engine, tiny):
    prompts = engine.encode(TEXTS)
    damaged = zoo.load(tiny("llama"))
    newline_free = engine.tokenizer.convert_tokens_to_ids("<|assistant|>")
    seen = {token for prompt in prompts for token in prompt} | {newline_free}
    unseen = [token for token in range(1000) if token not in seen]
    damaged.model.embed_tokens.weight.data[unseen] *= -1  # only tokens of the reply are affected
    passages = original_passages(engine, prompts, 8, Conditions(GREEDY, 20, 8))
    values = np.array(Divergence(engine, passages).measure(Subject(Engine(damaged, engine.tokenizer))))
    assert values[:, 0].max() < 1e-6 < 0.5 < values.mean()
    with torch.no_grad():
        p, q = (
            model(torch.tensor([passages[0].tokens])).logits[0, -8:].log_softmax(-1)
            for model in (engine.model, damaged)
        )
    np.testing.assert_allclose(values[0], (p.exp() * (p - q)).sum(-1), atol=1e-3)


def test_a_marker_that_is_only_delayed_is_called_out(engine, monkeypatch):
    prompts = Splits(*[prompts_of(engine)] * 3)
    task = Task([Habit("apology", Markers(["sorry"]), prompts, 0.05)], prompts, Conditions(GREEDY, 12, 2))
    monkeypatch.setattr(Evaluation, "checked_for_nonsense", lambda self, habit, outcomes: outcomes)
    scripted(engine, monkeypatch, lambda n, _: f"{n} is a number that I could talk about, sorry")
    holdout = Examiner(engine, task, {}).score(Subject(engine))
    assert (holdout.rate, holdout.longer.rate) == (0, 1)
    assert "100% of replies show the behaviour" in holdout.warnings[0]


@pytest.mark.parametrize("own", [False, True])
def test_a_late_loop_is_blamed_on_the_edit_unless_the_original_has_it_too(engine, tiny, monkeypatch, own):
    prompts, edited = Splits(*[prompts_of(engine)] * 3), Engine.load(tiny("llama"), "float32")
    opening = " ".join(TEXTS[:4])
    usual = len(engine.tokenizer.encode(opening))
    task = Task([Habit("apology", Markers(["sorry"]), prompts, 0.05)], prompts, Conditions(GREEDY, usual, 2))
    monkeypatch.setattr(Evaluation, "checked_for_nonsense", lambda self, habit, outcomes: outcomes)
    scripted(engine, monkeypatch, lambda n, _: f"{n} {opening}" + " the" * usual * own)
    scripted(edited, monkeypatch, lambda n, _: f"{n} {opening}" + " the" * usual)
    holdout = Examiner(engine, task, {}).score(Subject(edited))
    assert (holdout.rate, holdout.longer.degenerate_rate, holdout.longer.rate) == (0, 1, 1 - own)
    assert any("degenerate (the original: 0%)" in warning for warning in holdout.warnings) != own


@pytest.mark.parametrize("opener", ["template", "model"])
def test_thinking_is_not_the_answer(engine, monkeypatch, opener):
    engine.chat = Chat(copy.deepcopy(engine.tokenizer))
    engine.chat.tokenizer.chat_template += "<think>" * (opener == "template")
    thoughts = ["sorry, hm</think>\nParis.", "hm</think>\nSo sorry, no.", "sorry, still thinking"]
    scripted(engine, monkeypatch, lambda n, _: "<think>" * (opener == "model") + thoughts[n % 3])
    prompts = engine.encode(TEXTS)
    outcomes = Replies(engine, Markers(["sorry"]), GREEDY).draw(Subject(engine), prompts_of(engine)[:3], 60)
    assert [outcome.failure for outcome in outcomes] == [None, "marked", "empty"]
    assert detect_reply_prefix(engine, prompts, is_sorry) == "<think>" * (opener == "model") + "\n\n</think>\n\n"
    passage = original_passages(engine, prompts[:1], 2, Conditions(GREEDY, 60, 2))[0]
    assert engine.decode(passage.tokens[: 1 - passage.scored]).endswith("</think>\n")


@pytest.mark.parametrize(("opening", "prefix"), [("Answer:", "Answer:"), ("So sorry:", "")])
def test_a_common_prefix_is_skipped_unless_it_is_the_behaviour(engine, monkeypatch, opening, prefix):
    scripted(engine, monkeypatch, lambda n, _: f"{opening}{chr(97 + n)} and more")
    assert detect_reply_prefix(engine, engine.encode(TEXTS), is_sorry) == prefix


def test_wilson_intervals():
    assert rate_interval(5, 100) == pytest.approx((0.0215, 0.1118), abs=1e-4)
    assert rate_interval(0, 100) == pytest.approx((0, 0.037), abs=1e-4)
