"""Every family against `transformers` on each prompt alone."""

import random

import pytest
import torch

import zoo
from deburr import Engine

_chance = random.Random(0)
# Position scaling starts at 48 tokens: one prompt is past that, and one reply crosses it.
PROMPTS = [[_chance.randrange(10, 900) for _ in range(length)] for length in (1, 5, 12, 12, 42, 60)]
PROMPTS += [PROMPTS[5][:20] + [11, 12], PROMPTS[2]]


@pytest.mark.parametrize("family", zoo.ZOO)
def test_greedy_beams_and_logprobs_equal_transformers(tiny, family):
    engine, reference = Engine.load(tiny(family), "float32"), zoo.load(tiny(family))
    assert engine.path == zoo.ZOO[family][2]
    expected = [zoo.generate_alone(reference, prompt, 12) for prompt in PROMPTS]
    assert [reply.tokens for reply in engine.generate(PROMPTS, 12)] == expected
    assert [reply.tokens for reply in engine.generate(PROMPTS, 12, batch_size=3, prefill_chunk=5)] == expected
    if family != "recurrent_gemma":  # `transformers` does not reorder the state that its modules hold
        beams = [zoo.generate_alone(reference, prompt, 10, beams=3) for prompt in PROMPTS[2:6]]
        assert [reply.tokens for reply in engine.generate(PROMPTS[2:6], 10, beams=3)] == beams
    with torch.no_grad():
        logits = reference(input_ids=torch.tensor([PROMPTS[2]])).logits[0, -1]
    torch.testing.assert_close(engine.logprobs(PROMPTS)[2], logits.log_softmax(-1), atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", zoo.ZOO)
def test_scores_are_bitwise_independent_of_batching(tiny, family, dtype):
    if (family, dtype) == ("jamba", "float32"):
        pytest.skip("Mamba-1 layers differ in the last bits in float32, as the docs say")
    engine = Engine.load(tiny(family), dtype)
    together = engine.logprobs(PROMPTS)
    assert torch.equal(engine.logprobs(PROMPTS, batch_size=1, prefill_chunk=5), together)
    assert torch.equal(engine.logprobs(PROMPTS[::-1], batch_size=3).flip(0), together)
    assert engine.generate(PROMPTS, 8, batch_size=1) == engine.generate(PROMPTS, 8)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_the_attention_used_on_accelerators_is_exact_too(tiny, family):
    """In float64 no CPU kernel applies, so the engine takes the code that a GPU takes."""
    reference = zoo.load(tiny(family), torch.float64)
    reference.set_experts_implementation("eager")
    engine = Engine(reference, zoo.tokenizer())
    assert engine.path == "tuned"
    for beams in (1, 2):
        expected = [zoo.generate_alone(reference, prompt, 8, beams) for prompt in PROMPTS]
        assert [reply.tokens for reply in engine.generate(PROMPTS, 8, prefill_chunk=16, beams=beams)] == expected


@pytest.mark.parametrize("family", ["llama", "bloom", "lfm2", "qwen3_5", "jamba"])
def test_a_prompt_of_several_pieces(tiny, family):
    prompt = [_chance.randrange(10, 900) for _ in range(300)]
    (reply,) = Engine.load(tiny(family), "float32").generate([prompt], 6, prefill_chunk=64)
    assert reply.tokens == zoo.generate_alone(zoo.load(tiny(family)), prompt, 6)
