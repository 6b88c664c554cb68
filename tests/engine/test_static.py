"""The accelerator's runner, on the CPU and so without capture. Its costs are counted here, not timed."""

import random
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import zoo
from deburr import Engine
from deburr.decoding import GREEDY, USUAL
from deburr.edit.buffers import buffered
from deburr.edit.live import Subject, generate_each
from deburr.edit.projection import Edit, Projection, orthonormal
from deburr.engine import attention, decode
from deburr.engine.rows import Rows
from deburr.engine.sampler import on_device
from deburr.engine.step import Feed
from deburr.model.writers import find_writers
from studies import run_study

_chance = random.Random(0)
PROMPTS = [[_chance.randrange(10, 900) for _ in range(length)] for length in (1, 5, 12, 12, 42, 140)]
PROMPTS += [PROMPTS[5][:20] + [11, 12], PROMPTS[2], PROMPTS[2][:11] + [13], PROMPTS[4][:30]]
FAMILIES = "llama", "mistral", "qwen3", "gemma2", "gemma3", "phi", "gpt2", "opt", "mixtral", "gpt_oss", "deepseek_v3"


def random_edit(writers, seed, rank=1, scale=None):
    torch.manual_seed(seed)
    return Edit({one.name: Projection(orthonormal(torch.randn(rank, 64)), 1.5, scale) for one in writers[seed % 3 :]})


@pytest.fixture
def engine(tiny):
    return Engine.load(tiny("llama"), "float32", static=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_equal_those_of_transformers(tiny, family):
    engine, reference = Engine.load(tiny(family), "float32", static=True), zoo.load(tiny(family))
    assert engine.path == "static"
    expected = [zoo.generate_alone(reference, prompt, 11) for prompt in PROMPTS]
    assert [reply.tokens for reply in engine.generate(PROMPTS, 11)] == expected
    assert [reply.tokens for reply in engine.generate(PROMPTS, 11, batch_size=3, prefill_chunk=25)] == expected
    beams = [zoo.generate_alone(reference, prompt, 6, beams=3) for prompt in PROMPTS[2:5]]
    assert [reply.tokens for reply in engine.generate(PROMPTS[2:5], 6, beams=3, batch_size=2)] == beams


@pytest.mark.parametrize(("family", "path"), [("phi3_longrope", "tuned"), ("lfm2", "hybrid")])
def test_other_models_take_their_usual_path(tiny, family, path):
    assert Engine.load(tiny(family), "float32", static=True).path == path


@pytest.mark.parametrize("seed", range(4))
def test_samples_and_early_stops_are_those_of_the_cpu_runner(tiny, engine, seed):
    chance = random.Random(seed)
    prompts = [chance.choice(PROMPTS)[: chance.randint(1, 30)] + [chance.randrange(10, 14)] for _ in range(40)]
    options = {"seed": seed, "temperature": 0.9, "top_k": 20, "decided": lambda row, tokens: len(tokens) > row % 13}
    sizes = {"batch_size": chance.choice([7, 8, 31, 40]), "prefill_chunk": chance.choice([9, 512])}
    expected = Engine.load(tiny("llama"), "float32").generate(prompts, 12, **options)
    assert engine.generate(prompts, 12, **options, **sizes) == expected


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_several_edits_share_a_batch(tiny, family, monkeypatch):
    static, usual = (Engine.load(tiny(family), "float32", static=choice) for choice in (True, False))
    ours, theirs = (find_writers(one.model, one.device) for one in (static, usual))
    edits = [Edit({}), random_edit(ours, 1), random_edit(ours, 2, rank=2, scale=torch.linspace(0.5, 1.5, 64))]
    expected = [Subject(usual, edit, theirs).generate(PROMPTS[:5], 9, USUAL) for edit in edits]
    assert expected[0] != expected[1] != expected[2]
    calls, generate = [], static.generate
    monkeypatch.setattr(static, "generate", lambda *args, **keys: calls.append(1) or generate(*args, **keys))
    subjects = [Subject(static, edit, ours) for edit in edits]
    assert generate_each(subjects, [PROMPTS[:5]] * 3, [[0] * 5] * 3, 9, USUAL) == expected
    assert len(calls) == 1
    assert [subject.generate(PROMPTS[:5], 9, USUAL) for subject in subjects] == expected


def test_the_cache_the_steps_and_the_edit_stay_in_place(engine):
    """A captured graph reads the same addresses for ever."""
    writers, seen = find_writers(engine.model, engine.device), []
    for seed in (3, 6):
        with Operations() as operations:
            Subject(engine, random_edit(writers, seed), writers).generate(PROMPTS[:4], 9, GREEDY)
        runner = engine.runner
        seen.append((runner._hooks, list(runner._steps.values()), runner._rows.layers[0][0].data_ptr()))
    assert seen[0] == seen[1] and len(seen[0][0]) == len(writers)
    assert operations.names["scatter_"] == 8 * 2 * 4


def test_a_failed_call_leaves_nothing_in_the_cache(engine):
    writers, expected = find_writers(engine.model, engine.device), engine.generate(PROMPTS[:3], 5)
    broken = Edit({writers[0].name: Projection(torch.full((1, 64), torch.nan), 1.0)})
    with pytest.raises(Exception, match="not finite"):
        Subject(engine, broken, writers).generate(PROMPTS[:5], 5, GREEDY)
    assert engine.generate(PROMPTS[:3], 5) == expected


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names[func.__name__.partition(".")[0]] += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def decoding(engine, edited=False):
    """The feeds of a first decode step."""
    runner, writers = engine.runner, find_writers(engine.model, engine.device)
    edits = [random_edit(writers, seed) for seed in (1, 2)] if edited else []
    with buffered(runner.call, edits, writers), runner.session(0, rows=Rows(4, 60)):
        lanes = [runner.open(len(prompt)) for prompt in PROMPTS[:4]]
        runner.forward([Feed(lane, prompt, 0) for lane, prompt in zip(lanes, PROMPTS)])
        yield [Feed(lane, [50], 1) for lane in lanes]


@pytest.mark.parametrize("how", [GREEDY, USUAL])
def test_eight_steps_wait_for_the_host_once(engine, how, monkeypatch):
    waits = Counter()
    for name in ("cpu", "tolist", "item", "__bool__", "__int__", "__float__", "__index__"):
        own = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *args, name=name, own=own: waits.update([name]) or own(*args))
    with decoding(engine, edited=True) as feeds, Operations() as operations:
        waits.clear()
        drawn = engine.runner.run_on(feeds, np.ones((8, 4), np.int64), lambda *given: on_device(*given, how))
    assert drawn.shape == (8, 2, 4) and waits == {"cpu": 1}
    assert not operations.names.keys() & {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"}
    assert operations.names["lift_fresh"] == 2  # from the host: the first tokens, and the noise keys


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_a_step_makes_fewer_operations_than_that_of_transformers(tiny, family):
    engine, reference = Engine.load(tiny(family), "float32", static=True), zoo.load(tiny(family))
    reference.set_attn_implementation("sdpa")
    mask = torch.ones(4, 13, dtype=torch.long)
    mask[0, :5] = 0
    with torch.no_grad():
        cache = reference(input_ids=mask[:, 1:] * 20, attention_mask=mask[:, :-1]).past_key_values
        inputs = {"input_ids": mask[:, -1:], "position_ids": mask.sum(1, keepdim=True), "attention_mask": mask}
        with Operations() as theirs:
            reference(**inputs, cache=cache)
    with decoding(engine) as feeds:
        step, _ = engine.runner.step_for(feeds)
        with step.prepared(), Operations() as ours:
            step()
    assert 0 < ours.names.total() < theirs.names.total()


def test_a_step_with_edits_compiles_as_one_graph(engine):
    graphs = []
    with decoding(engine, edited=True) as feeds:
        step, _ = engine.runner.step_for(feeds)
        compiled = torch.compile(step.compute, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        with step.prepared():
            for token in (50, 60):
                torch.testing.assert_close(compiled(), step.compute())
                step.advance(torch.full((8,), token))
    assert len(graphs) == 1


def test_a_whole_study_uses_few_attention_shapes(config_file, monkeypatch):
    shapes, mix = set(), attention.mix

    def counted(queries, keys, *rest, **named):
        shapes.add((queries.shape, keys.shape))
        return mix(queries, keys, *rest, **named)

    for module in (attention, decode):
        monkeypatch.setattr(module, "mix", counted)
    monkeypatch.setattr("deburr.pipeline.run.report", lambda output: None)
    result = run_study(config_file, batching__static=True)
    print(sorted(shapes))
    assert len(result.trials) == 12 and result.selected.verification.kl_from_live_edit < 1e-5
    assert 0 < len(shapes) <= 32
