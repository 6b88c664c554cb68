import random
from dataclasses import replace

import pytest
import torch

import zoo
from deburr import DeburrError, Engine
from deburr.data.conversation import Conversation
from deburr.data.encoded import Prompt
from deburr.data.variety import reworded
from deburr.edit.live import applied
from deburr.edit.space import Fit, Space
from deburr.engine import Reply
from deburr.errors import MemoryExhausted
from deburr.fit.fitter import Fitter
from deburr.fit.gradients import Gradients
from deburr.fit.lessons import Tutor
from deburr.fit.losses import still, taught, unlikely
from deburr.fit.material import held_passages
from deburr.habits.markers import Markers
from deburr.measure.passages import Passage, Phrase, Slip
from deburr.measure.replies import Replies
from deburr.measure.slips import margin, slips_in
from deburr.measure.variation import Variation
from deburr.study.stages import FIT, ORIGINAL, SITES, directions_of
from studies import run_study, saved, weights


class Bench:
    def __init__(self, file, **settings):
        self.study = saved(file)
        self.model, self.task, stored = self.study.model(), self.study.task, self.study.stages.require
        search = self.study.definition.settings.search.model_copy(update=settings)
        self.space = Space(search, stored(SITES), [stored(directions_of(0))])
        self.slips = stored(ORIGINAL).slips["target"]
        self.fit = Fit(stored(FIT).strengths.clone().requires_grad_(), stored(FIT).offsets.clone().requires_grad_())
        reference = torch.randn(2, 1000, generator=torch.Generator().manual_seed(0))
        self.terms = [
            *(unlikely(slip, 5) for slip in self.slips),
            *(still(Passage([1, 7, 30 + n, 8], 2), reference, 20) for n in range(5)),
        ]
        self.gradients = Gradients(self.model.engine, self.model.writers, self.space)


@pytest.fixture
def bench(finished):
    return Bench(finished[0])


def test_the_gradient_is_that_of_plain_transformers_on_a_cached_prompt(bench):
    model = bench.model.engine.model

    def logits(passage):
        with torch.no_grad():
            cache = model(torch.tensor([passage.tokens[: -passage.scored]])).past_key_values
        return model(torch.tensor([passage.tokens[-passage.scored :]]), cache=cache).logits[0]

    with torch.enable_grad(), applied(bench.space.edit({}, bench.fit), bench.model.writers):
        total = sum(term.loss(logits(term.passage)) for term in bench.terms)
    expected = torch.autograd.grad(total, (bench.fit.strengths, bench.fit.offsets))
    torch.testing.assert_close(bench.gradients.of(bench.fit, bench.terms), list(expected), atol=1e-2, rtol=1e-3)


def test_a_passage_meets_the_unedited_layers_once_and_that_changes_no_bit(bench):
    engine, calls = bench.model.engine, []
    engine.model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: calls.append(1))
    bench.gradients.of(bench.fit, bench.terms[::2])
    bench.gradients.of(bench.fit, bench.terms[1::2])
    before = len(calls)
    with_caches = bench.gradients.of(bench.fit, bench.terms)
    assert len(calls) == before > 0
    engine.planner.drop_caches()
    engine.planner.allow_cache = lambda *_: False
    assert all(map(torch.equal, bench.gradients.of(bench.fit, bench.terms), with_caches, strict=True))
    assert len(calls) > before


@pytest.mark.parametrize("shortage", ["raised", "predicted"])
def test_a_step_that_does_not_fit_is_split_and_adds_up_the_same(bench, monkeypatch, shortage):
    expected, engine, sizes = bench.gradients.of(bench.fit, bench.terms), bench.model.engine, []
    recorded = engine.differentiable_logits

    def limited(sequences, *others):
        if len(sequences) > 2 and shortage == "raised":
            raise torch.OutOfMemoryError
        sizes.append(len(sequences))
        return recorded(sequences, *others)

    monkeypatch.setattr(engine, "differentiable_logits", limited)
    if shortage == "predicted":
        longest = max(bench.terms, key=lambda term: bench.gradients.bytes_for([term]))
        engine.planner.used_bytes, engine.planner.max_memory = (
            lambda: 0,
            bench.gradients.bytes_for([longest] * 2) / 0.85,
        )
    torch.testing.assert_close(bench.gradients.of(bench.fit, bench.terms), expected, atol=1e-2, rtol=1e-3)
    assert sum(sizes) == len(bench.terms) and max(sizes) <= 3


def test_recomputing_keeps_far_less_and_changes_no_bit(bench):
    found = {}
    for recompute in (False, True):
        kept = {}

        def keep(tensor, kept=kept):
            kept[tensor.data_ptr()] = tensor.shape[-1:]
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            found[recompute] = bench.gradients._in_one_pass(bench.fit, bench.terms, recompute)
        assert ((zoo.MHA["intermediate_size"],) in kept.values()) != recompute
    assert all(map(torch.equal, *found.values(), strict=True))


def test_a_long_prompt_costs_the_fit_little_more_than_its_cache(bench):
    engine = bench.model.engine
    short, long = (engine.gradient_bytes([length], [2], 3) for length in (90, 500))
    assert long - short < 410 * engine.footprint.per_token + 5_000_000


def test_the_losses():
    logits = torch.zeros(2, 10, requires_grad=True)
    (push,) = torch.autograd.grad(unlikely(Slip([1, 2, 3, 4], 2, False), 5).loss(logits), logits)
    assert push.argmax(-1).tolist() == [3, 4]
    assert unlikely(Slip([1, 2, 3, 4], 2, False), 5).loss(-30 * torch.eye(10)[[3, 4]]) < 1e-6
    # Taught in the proportions that a temperature gives, the logits have nothing to learn.
    own = torch.tensor([[1.0, 0.0]], requires_grad=True)
    shares = (own.detach() / 0.5).softmax(-1)[0]
    mixed = sum(share * taught(Phrase([9, token], 1), 0.5).loss(own) for token, share in enumerate(shares))
    assert torch.autograd.grad(mixed, own)[0].abs().max() < 1e-6
    held = still(Passage([1, 2], 2), torch.eye(10)[:2], 20)
    assert held.loss(torch.eye(10)[:2] + 7) < 1e-5 < held.loss(logits)


@pytest.mark.parametrize("keeps_meaning", [False, True])
def test_rounds_make_the_habit_less_likely_and_repeat_exactly(finished, monkeypatch, keeps_meaning):
    monkeypatch.setattr(Tutor, "samples", 48)  # a random model's slips have nothing in common, so few can be learnt

    def fitted():
        bench = Bench(finished[0], fit_steps=32 if keeps_meaning else 20)
        task = replace(bench.task, habits=[replace(bench.task.habits[0], keeps_meaning=keeps_meaning)])
        fitter = Fitter(
            bench.model.engine, bench.model.writers, bench.space, task, bench.study.stages.require(ORIGINAL)
        )
        state = fitter.run_round(1, fitter.run_round(0, None))
        return bench, state, fitter.finish(state)

    (bench, state, fit), (_, _, again) = fitted(), fitted()
    assert torch.equal(fit.offsets, again.offsets) and state.lessons["target"].survivors
    edited, slips = bench.model.subject(bench.space.edit({}, fit)), state.lessons["target"].slips
    better = [slip.better for slip in slips if slip.better]
    before, after = (
        margin(one, slips) - (margin(one, better) if better else 0) for one in (bench.model.subject(), edited)
    )
    assert after > before + 0.1 and bool(better) == bool(fit.taught) == keeps_meaning


@pytest.mark.parametrize(
    ("marker", "reply", "opens"),
    [("sorry", "Sorry, no.", True), ("re:^\\s*1[.]", "A few of the things to try:\n1. Go", False)],
)
def test_a_slip_ends_with_its_marker(bench, marker, reply, opens):
    engine, prompt = bench.model.engine, Prompt(Conversation.of("a"), [1, 7, 8])
    replies = Replies(engine, Markers([marker]), bench.task.conditions.decoding)
    (outcome,) = replies.judge([prompt], [Reply(zoo.tokenizer().encode(reply), reply, "end")])
    (slip,) = slips_in(replies.answers, [prompt], [outcome])
    assert engine.decode(slip.tokens[3:]) == ("Sorry" if opens else reply.removesuffix(" Go"))
    assert slip.opens_reply == opens


def test_nothing_that_is_scored_is_held_still(bench):
    task, engine = bench.task, bench.model.engine
    task.neutral.holdout.append(Prompt(Conversation.of("hello"), engine.chat.encode("Hello!")))
    passages = held_passages(Variation(engine, task, "fit"), {}).divergence.passages
    scored = [prompt.tokens for prompt in (*task.neutral.search, *task.neutral.holdout)]
    assert len(passages) > 60 and not any(one.tokens[: len(tokens)] == tokens for one in passages for tokens in scored)


def test_rewording_touches_only_the_last_turn():
    turns = [
        {"role": role, "content": "Can you book me a class for next week?"} for role in ("user", "assistant", "user")
    ]
    found = [reworded(Conversation.of(turns), random.Random(seed)) for seed in range(9)]
    assert all(one.messages[:2] == turns[:2] for one in found) and len({one.prompt for one in found}) > 5


@pytest.mark.parametrize(
    ("error", "kind"), [(RuntimeError("no derivative"), DeburrError), (MemoryError(), MemoryExhausted)]
)
def test_a_failed_fit_stops_the_run_and_the_next_goes_on_as_planned(finished, config_file, monkeypatch, error, kind):
    def refuse(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(kind, match="no derivative|a sequence of") as caught:
        patch.setattr(Engine, "differentiable_logits", refuse)
        run_study(config_file, batching__wait=0)
    assert caught.value.exit_code == 1
    assert run_study(config_file).trials == finished[1].trials
    assert weights(config_file.with_name("out")) == weights(finished[0].with_name("out"))
