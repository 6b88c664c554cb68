import random
import subprocess
import sys

import pytest
import torch

import zoo
from deburr import Engine, InputError
from deburr.batching import BatchPlanner
from deburr.edit.live import Subject
from deburr.edit.projection import Edit, Projection, orthonormal
from deburr.engine.logits import divergences, top_tokens
from deburr.errors import NonFiniteError
from deburr.model.writers import find_writers
from studies import SMOL, lines_of

PROMPTS = lines_of("questions.txt", 20)


@pytest.fixture
def engine(tiny):
    return Engine.load(tiny("llama"), "float32")


def count_passes(engine, monkeypatch):
    passes, forward = [], engine.runner.forward

    def counting(feeds, *args):
        passes.append(sum(len(feed.tokens) for feed in feeds))
        return forward(feeds, *args)

    monkeypatch.setattr(engine.runner, "forward", counting)
    return passes


@pytest.mark.parametrize("beams", [1, 2, 4])
def test_replies_that_end_match_transformers(tiny, beams):
    model = zoo.load(tiny("llama"))
    model.generation_config.eos_token_id = list(range(100, 130))  # so many that replies end at all lengths
    engine = Engine(model, zoo.tokenizer())
    replies = engine.generate(PROMPTS, 16, beams=beams, batch_size=6)
    assert [reply.tokens for reply in replies] == [
        zoo.generate_alone(model, p, 16, beams) for p in engine.encode(PROMPTS)
    ]
    assert {reply.finish for reply in replies} == {"end", "length"}


def test_residuals_are_the_models_hidden_states(engine):
    (prompt,) = engine.encode(PROMPTS[:1])
    states = engine.model(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    expected = torch.stack([state[0, -1] for state in states[1:-1]])  # the last has been through the final norm
    torch.testing.assert_close(engine.residuals(PROMPTS)[0, :-1], expected, atol=1e-3, rtol=1e-4)


def test_a_shared_prefix_is_read_once_and_decided_rows_retire(engine, monkeypatch):
    passes = count_passes(engine, monkeypatch)
    replies = engine.generate([[*range(10, 60), last] for last in range(100, 140)], 50, decided=lambda _, tokens: True)
    assert passes == [50 + 40]
    assert {(len(reply.tokens), reply.finish) for reply in replies} == {(1, "decided")}


def test_an_earlier_reply_saves_passes_and_a_wrong_one_changes_nothing(engine, monkeypatch):
    (expected,) = engine.generate(PROMPTS[:1], 40)
    passes = count_passes(engine, monkeypatch)
    assert engine.generate(PROMPTS[:1], 40, earlier=[[expected.tokens]]) == [expected]
    assert len(passes) < 10
    misleading = [token if index % 5 else 17 for index, token in enumerate(expected.tokens, 1)]
    assert engine.generate(PROMPTS[:1], 40, earlier=[[misleading]]) == [expected]


def test_finished_rows_survive_running_out_of_memory(engine, monkeypatch):
    def run(on_reply=None):
        return engine.generate(PROMPTS, 12, decided=lambda index, tokens: len(tokens) > index % 12, on_reply=on_reply)

    expected, forward, chance, heard = run(), engine.runner.forward, random.Random(0), []
    attempts = []
    engine.planner.on_attempt, engine.planner.wait = attempts.append, 0.01

    def failing(feeds, *args):
        if len(feeds) > 2 and chance.random() < 0.5:
            torch.empty(1 << 60, dtype=torch.uint8)
        return forward(feeds, *args)

    monkeypatch.setattr(engine.runner, "forward", failing)
    assert run(lambda index, _: heard.append(index)) == expected
    assert sorted(heard) == list(range(len(PROMPTS)))
    assert sum(not attempt.fitted for attempt in attempts) > 1


def test_one_prompt_that_does_not_fit_is_read_in_smaller_chunks(engine, monkeypatch):
    prompt = list(range(10, 310))
    expected, forward = engine.generate([prompt], 4), engine.runner.forward

    def small(feeds, *args):
        if len(feeds[0].tokens) > 50:
            raise MemoryError
        return forward(feeds, *args)

    monkeypatch.setattr(engine.runner, "forward", small)
    assert engine.generate([prompt], 4) == expected


def test_optional_caches_change_no_bit(tiny):
    engine = Engine.load(tiny("llama"), "bfloat16")
    writers, torch_chance = find_writers(engine.model, engine.device), torch.Generator().manual_seed(0)
    basis, calls = orthonormal(torch.randn(1, 64, generator=torch_chance)), []
    engine.model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: calls.append(1))

    def read(strength, repeated):
        subject = Subject(engine, Edit({w.name: Projection(basis, strength) for w in writers if w.layer >= 2}), writers)
        return torch.cat(subject.read(PROMPTS, [2] * 20, lambda _, rows: rows, repeated=repeated, prefill_chunk=40))

    read(0.3, repeated=True)
    assert calls
    calls.clear()
    with_caches = read(1.0, repeated=True)
    assert not calls
    engine.planner.drop_caches()
    engine.planner.allow_cache = lambda *_: False
    assert torch.equal(read(1.0, repeated=False), with_caches)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_vocabulary_reductions_equal_torch(dtype):
    torch.manual_seed(0)
    a, b = (5 * torch.randn(2, 5, 260_003)).to(dtype)
    a[:, 7] = b[:, 7] = -torch.inf  # a suppressed token
    p, q = a.double().log_softmax(-1), b.double().log_softmax(-1)
    torch.testing.assert_close(torch.from_numpy(divergences(a, b)), (p.exp() * (p - q)).nansum(-1), rtol=1e-4, atol=0)
    scores, tokens = top_tokens(a, 4, normalise=True)
    torch.testing.assert_close(torch.from_numpy(scores).double(), p.topk(4).values, rtol=0, atol=1e-4)
    assert top_tokens(a, 1, normalise=False)[1][:, 0].tolist() == a.argmax(-1).tolist()
    a[2, 99] = torch.nan
    with pytest.raises(NonFiniteError):
        top_tokens(a, 1, normalise=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"prompts": [[]]}, "token ids"),
        ({"prompts": [[10**6]]}, "token ids"),
        ({"prompts": "one string"}, "list"),
        ({"prompts": [[10] * 500]}, "too long"),
        ({"prompts": ["a"], "beams": 0}, "beams"),
        ({"prompts": ["a"], "batch_size": -1}, "batch_size"),
    ],
)
def test_bad_calls(engine, call, message):
    with pytest.raises(InputError, match=message):
        engine.generate(**call)


def test_no_prompts(engine):
    assert engine.generate([]) == []


def test_a_real_model_in_float32_equals_transformers():
    engine = Engine.load(SMOL, "float32")
    expected = [zoo.generate_alone(engine.model, prompt, 16) for prompt in engine.encode(PROMPTS[:4])]
    assert [reply.tokens for reply in engine.generate(PROMPTS[:4], 16)] == expected


def test_a_real_model_in_bfloat16_is_batch_invariant():
    engine = Engine.load(SMOL, "bfloat16", planner=BatchPlanner())
    together = engine.generate(PROMPTS[:8], 20)
    assert engine.generate(PROMPTS[:8], 20, batch_size=1) == together
    assert engine.generate(PROMPTS[:8], 20, batch_size=3, prefill_chunk=5) == together


SQUEEZED = """
import resource, sys, psutil
from deburr import Engine
engine = Engine.load(sys.argv[1], "float32")
prompts = [[10 + n % 900, 10 + n // 900] for n in range(1200)]
stop = lambda index, tokens: len(tokens) == 3
expected, attempts = engine.generate(prompts, 500, decided=stop), []
engine.planner.on_attempt = attempts.append
if sys.argv[2] == "blind":
    engine.planner.free_bytes = lambda: 1 << 50
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 400_000_000, -1))
assert engine.generate(prompts, 500, decided=stop, batch_size=1200) == expected
assert attempts[-1].size < 1200 and all(attempt.fitted for attempt in attempts) == (sys.argv[2] != "blind")
"""


@pytest.mark.parametrize("planner", ["predicting", "blind"])
def test_a_real_limit_on_the_address_space(tiny, planner):
    done = subprocess.run([sys.executable, "-c", SQUEEZED, tiny("llama"), planner], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
