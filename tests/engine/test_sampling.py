import copy
import random

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import zoo
from deburr import Engine, InputError
from deburr.decoding import Decoding
from deburr.engine.sampler import drawn_tokens
from deburr.errors import NonFiniteError
from studies import lines_of

PROMPTS = lines_of("questions.txt", 10)
SETTINGS = [(1.0, 1.0, 0), (0.7, 0.95, 50), (1.5, 0.6, 0), (0.8, 1.0, 5), (2.0, 0.3, 20), (0.5, 1.0, 5000)]


def probabilities(logits, temperature, top_p, top_k):
    scores = TemperatureLogitsWarper(temperature)(None, logits[None].float())
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return TopPLogitsWarper(top_p)(None, scores)[0].double().softmax(-1)


def assert_drawn_from(expected, tokens):
    """Pearson's test, with rare tokens pooled, at five standard deviations."""
    counts, expected = torch.bincount(torch.tensor(tokens), minlength=len(expected)), expected * len(tokens)
    assert not counts[expected == 0].any()
    common = expected >= 10
    counts, expected = (torch.cat((part[common], part[~common].sum()[None])) for part in (counts, expected))
    statistic, freedom = ((counts - expected) ** 2 / expected.clamp(min=1e-9)).sum(), int(common.sum())
    assert statistic < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("settings", SETTINGS)
def test_frequencies_agree_with_the_processors_of_transformers(settings):
    logits = 3 * torch.randn(301, generator=torch.Generator().manual_seed(0))
    logits[7] = -torch.inf
    chance = random.Random(0)
    keys, rows = [chance.getrandbits(32) for _ in range(20_000)], logits.expand(20_000, -1)
    by_kernel, by_torch = (drawn_tokens(part, keys, Decoding(*settings)) for part in (rows, rows.double()))
    assert_drawn_from(probabilities(logits, *settings), by_kernel)
    assert sum(a != b for a, b in zip(by_kernel, by_torch)) <= 2  # near ties may round either way


def test_the_engines_first_and_second_tokens_follow_the_model(tiny):
    engine, model, prompt = Engine.load(tiny("llama"), "float32"), zoo.load(tiny("llama")), [1, 7, 300, 8]
    replies = engine.generate([prompt] * 4000, 2, temperature=0.7, top_p=0.9, top_k=6, seed=3)
    first = [reply.tokens[0] for reply in replies]
    commonest = max(set(first), key=first.count)
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, commonest]])).logits[0]
    assert_drawn_from(probabilities(logits[-2], 0.7, 0.9, 6), first)
    second = [reply.tokens[1] for reply in replies if reply.tokens[0] == commonest]
    assert_drawn_from(probabilities(logits[-1], 0.7, 0.9, 6), second)


@pytest.mark.parametrize(("family", "dtype"), [("llama", "bfloat16"), ("lfm2", "float32"), ("bloom", "float32")])
def test_a_sampled_reply_depends_on_its_seed_and_not_on_its_batch(tiny, family, dtype):
    engine, how = Engine.load(tiny(family), dtype), {"temperature": 0.8, "top_p": 0.95, "top_k": 50, "seed": 1}
    together = engine.generate(PROMPTS, 20, **how)
    assert [engine.generate([prompt], 20, **how)[0] for prompt in PROMPTS] == together
    assert engine.generate(PROMPTS[::-1], 20, 3, 5, **how)[::-1] == together
    assert engine.generate(PROMPTS, 20, earlier=[[reply.tokens] for reply in together], **how) == together
    assert all(a != b for a, b in zip(engine.generate(PROMPTS, 20, **how | {"seed": 2}), together))
    first, second = engine.generate(PROMPTS[:1] * 2, 20, **how)
    assert first == together[0] != second == engine.generate(PROMPTS[:1], 20, samples=[1], **how)[0]


@pytest.mark.parametrize("how", [{"temperature": 0, "top_k": 9}, {"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-60}])
def test_the_limits_of_sampling_are_greedy(tiny, how):
    engine = Engine.load(tiny("llama"), "float32")
    assert engine.generate(PROMPTS, 8, **how) == engine.generate(PROMPTS, 8)


@pytest.mark.parametrize(
    "how", [{"temperature": -1}, {"temperature": torch.nan}, {"top_p": 0}, {"top_k": 1.5}, {"beams": 2, "top_k": 3}]
)
def test_bad_settings(tiny, how):
    with pytest.raises(InputError, match=next(iter(how))):
        Engine.load(tiny("llama"), "float32").generate(PROMPTS, 2, **how)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_logits_that_are_not_finite(dtype):
    with pytest.raises(NonFiniteError):
        drawn_tokens(torch.tensor([[0.0, torch.nan, 1.0]], dtype=dtype), [1], Decoding(1.0))


@pytest.mark.parametrize("place", ["tokenizer", "template"])
def test_a_reply_stops_at_a_turns_end_that_the_generation_config_does_not_name(tiny, place):
    model, tokenizer, prompt = zoo.load(tiny("llama")), copy.deepcopy(zoo.tokenizer()), [1, 7, 300, 8]
    whole = zoo.generate_alone(model, prompt, 8)
    end = tokenizer.convert_ids_to_tokens(whole[4])
    tokenizer.add_special_tokens({"eos_token": end} if place == "tokenizer" else {"extra_special_tokens": [end]})
    if place == "template":
        tokenizer.chat_template = zoo.TEMPLATE.replace("\n", end)
    (reply,) = Engine(model, tokenizer).generate([prompt], 8)
    assert (reply.tokens, reply.finish) == (whole[: whole.index(whole[4])], "end")
