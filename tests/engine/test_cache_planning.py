"""Seeded random workloads, against `transformers` on one prompt at a time."""

import random

import pytest

import zoo
from deburr import Engine
from deburr.batching import BatchPlanner


def model_with(family, threshold):
    kind, config, _ = zoo.ZOO[family]
    if family == "phi3_longrope":
        limit = {"original_max_position_embeddings": threshold}
        config = config | limit | {"rope_parameters": zoo.LONGROPE | limit}
    elif family == "llama_dynamic_ntk":
        config = config | {"max_position_embeddings": threshold}
    model = zoo.build(kind, config, zoo.tokenizer()).eval()
    model.generation_config.eos_token_id = [2, *range(100, 115)]  # so that rows retire at different steps
    return model


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("family", ["phi3_longrope", "llama_dynamic_ntk", "mistral", "lfm2"])
def test_any_lengths_shared_starts_thresholds_and_beams(family, seed):
    chance = random.Random(f"{family}{seed}")
    threshold = chance.choice((12, 24, 48))
    model, prompts = model_with(family, threshold), []
    engine = Engine(model, zoo.tokenizer())
    for _ in range(chance.randint(1, 6)):
        length = chance.choice((chance.randint(1, threshold + 20), threshold + chance.randint(-6, 1)))
        start = chance.choice(prompts)[: chance.randint(0, length)] if prompts else []
        prompts.append(start + [chance.randrange(10, 900) for _ in range(length - len(start))])
    beams, tokens = chance.choice((1, 1, 2, 3)), chance.randint(1, 14)
    expected = [zoo.generate_alone(model, prompt, tokens, beams) for prompt in prompts]
    for size in (None, *range(1, len(prompts))):
        replies = engine.generate(prompts, tokens, size, chance.choice((None, 3, 17)), beams)
        assert [reply.tokens for reply in replies] == expected


def test_chat_prompts_that_cross_the_longrope_threshold(tiny):
    prompts = [[*range(10, 24), *range(200 + length, 186 + 2 * length)] for length in (22, 27, 41, 69)]
    prompts[2][14] = 900  # read last, so that its keys are the ones kept for sharing
    replies = Engine.load(tiny("phi3_longrope"), "float32").generate(prompts, 16)
    model = zoo.load(tiny("phi3_longrope"))
    assert [reply.tokens for reply in replies] == [zoo.generate_alone(model, prompt, 16) for prompt in prompts]


@pytest.mark.parametrize(("options", "first"), [({}, 200), ({"beams": 4}, 60), ({"batch_size": 600}, 600)])
def test_a_cpu_batch_stops_growing_unless_a_size_is_set(tiny, options, first):
    attempts = []
    engine = Engine.load(tiny("llama"), planner=BatchPlanner(on_attempt=attempts.append))
    assert len(engine.generate([[5, 6 + row % 50] for row in range(600)], 2, **options)) == 600
    assert attempts[0].size == first
