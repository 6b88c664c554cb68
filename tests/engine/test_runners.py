"""The contract that every runner keeps, against one plain pass of `transformers`."""

import logging
import subprocess
import sys

import pytest
import torch

import zoo
from deburr import Engine
from deburr.engine import gradients
from deburr.engine.rows import Rows
from deburr.engine.runners.cacheless import CachelessRunner
from deburr.engine.runners.calls import ModelCall
from deburr.engine.runners.general import GeneralRunner
from deburr.engine.runners.hybrid import HybridRunner
from deburr.engine.runners.packed import PackedRunner
from deburr.engine.runners.static import StaticRunner
from deburr.engine.step import Feed

RUNNERS = {
    "packed, fused": ("llama", PackedRunner, True),
    "packed": ("deepseek_v3", PackedRunner, False),
    "static": ("mistral", StaticRunner, False),
    "hybrid": ("lfm2", HybridRunner, True),
    "general": ("llama", GeneralRunner, False),
    "cacheless": ("llama", CachelessRunner, False),
}
A, B = list(range(20, 32)), list(range(50, 59))


@pytest.fixture(params=RUNNERS)
def runner(request, tiny):
    family, kind, fuse = RUNNERS[request.param]
    return kind(ModelCall(zoo.load(tiny(family)).requires_grad_(False), fuse))


def plain(runner, tokens, **options):
    return runner.call.model(input_ids=torch.tensor([tokens]), use_cache=False, **options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-4)


def test_kept_outputs_come_in_the_order_of_the_feeds(runner):
    a, b = (plain(runner, tokens).logits[0] for tokens in (A, B))
    with runner.session(40, rows=Rows(3, len(A))):
        first, second, third = (runner.open(len(tokens)) for tokens in (A, B, A))
        logits = runner.forward([Feed(first, A[:-1], 2), Feed(second, B[:-1], 0), Feed(third, A[:-1], 1)])
        assert_close(logits, a[[-3, -2, -2]])
        assert_close(runner.forward([Feed(second, B[-1:], 1), Feed(first, A[-1:], 1)]), torch.stack((b[-1], a[-1])))
        assert (first.tokens, second.tokens) == (A, B)


def test_a_fork_goes_its_own_way_and_outlives_its_parent(runner):
    expected = [plain(runner, [*A, *more]).logits[0, -1] for more in ([70], [71], [71, 72])]
    with runner.session(2 * len(A) + 4, rows=Rows(2, len(A) + 2)):
        parent = runner.open(len(A))
        runner.forward([Feed(parent, A, 0)])
        fork = runner.open(len(A), 0, parent, len(A))
        both = runner.forward([Feed(parent, [70], 1), Feed(fork, [71], 1)])
        runner.close(parent)
        assert_close(torch.cat((both, runner.forward([Feed(fork, [72], 1)]))), torch.stack(expected))


def test_closing_a_lane_frees_its_room(runner):
    expected = plain(runner, A).logits[0, -1:]
    with runner.session(len(A), rows=Rows(1, len(A))):
        for _ in range(9):
            lane = runner.open(len(A), len(A))
            assert_close(runner.forward([Feed(lane, A, 1)]), expected)
            runner.close(lane)


def test_residuals(runner):
    states = plain(runner, A, output_hidden_states=True).hidden_states[1:-1]  # the last is past the final norm
    with runner.session(len(A)):
        found = runner.forward([Feed(runner.open(len(A)), A, 1)], residuals=True)
    assert_close(found[0, :-1], torch.stack([state[0, -1] for state in states]))


def test_a_session_leaves_an_ordinary_model_even_if_it_fails(runner):
    before = plain(runner, A).logits
    with pytest.raises(ZeroDivisionError), runner.session(len(A)):
        runner.forward([Feed(runner.open(len(A)), A, 1 // 0)])
    assert torch.equal(plain(runner, A).logits, before)


@pytest.mark.parametrize("length", [12, 300])
def test_recorded_logits_and_their_gradient(runner, length):
    start = [10 + 7 * n % 800 for n in range(length)]
    sequences, keep, gain = [[*start, 30, 31], B, [*start, 40]], [2, 1, 3], torch.ones(64, requires_grad=True)
    held = [0]  # as in the recorded pass, the plain one holds the tokens before the kept ones constant

    def scale(_, __, output):
        return torch.cat((output[:, : held[0]] * gain.detach(), output[:, held[0] :] * gain), 1)

    runner.call.layers[1].register_forward_hook(scale)
    ours, theirs = gradients.recorded_logits(runner, sequences, keep, chunk=50), []
    for tokens, count in zip(sequences, keep):
        held[0] = len(tokens) - count if runner.traits.packs else 0
        theirs.append(plain(runner, tokens).logits[0, -count:])
    assert_close(torch.cat(ours), torch.cat(theirs))
    actual, expected = (torch.autograd.grad(torch.cat(side)[:, :50].sum(), gain)[0] for side in (ours, theirs))
    torch.testing.assert_close(actual, expected, atol=1e-3 * float(expected.abs().max()), rtol=0)


def test_falling_back_to_a_slower_runner_is_a_warning_with_the_cause(tiny, monkeypatch, caplog):
    monkeypatch.setattr(PackedRunner, "forward", lambda *_: 1 / 0)
    assert Engine.load(tiny("llama"), "float32").path == "general"
    assert any(r.levelno == logging.WARNING and "ZeroDivisionError" in r.getMessage() for r in caplog.records)


def test_numba_waits_for_a_model_on_the_cpu():
    code = "import sys, deburr; deburr.Engine, deburr.run; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
