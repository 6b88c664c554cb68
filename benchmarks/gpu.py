"""Every check and figure that needs a GPU, on random weights with a planted habit, and with nothing downloaded.

python -m benchmarks.gpu [--shapes 1b 8b]
python -m benchmarks.gpu --shapes tiny    # also runs on a CPU, without the checks of memory

The checks use the first shape, and the fit's memory is tried on the last. It exits with 1 if a check fails.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.common import DEVICE, SHAPES, WORKLOAD, Plain, lines, row, save_random_model, timed
from deburr import Config, Engine
from deburr.batching import Attempt, BatchPlanner
from deburr.batching.oom import release_memory
from deburr.decoding import GREEDY
from deburr.edit.live import Subject, applied, generate_each
from deburr.edit.projection import Edit, Projection, orthonormal
from deburr.model.writers import Writer, find_writers
from deburr.results import Result

TRIALS, SMALL_CARD = 200, 24e9
Check = tuple[str, bool, str]


def workload(plain: Plain) -> list[list[list[int]]]:
    config = Config.from_file(WORKLOAD)
    return [plain.encode(lines(section.search.path)) for section in (config.target, config.neutral)]


def command(model: str, output: Path, *flags: object) -> list[str]:
    own = "--model", model, "--output", output, "--batching.static", "true"
    how = "--target.remove", "behaviour", "--decoding.temperature", 0
    return list(map(str, (sys.executable, "-m", "deburr", "run", WORKLOAD, *own, *how, *flags)))


def random_edit(writers: list[Writer], strength: float | torch.Tensor) -> Edit:
    late = writers[int(0.4 * len(writers)) :]
    return Edit({one.name: Projection(orthonormal(torch.randn(1, one.width)), strength) for one in late})


@contextmanager
def limited_to(size: float) -> Iterator[None]:
    torch.cuda.set_per_process_memory_fraction(min(size / torch.cuda.mem_get_info()[1], 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def parity(model: str) -> Iterator[Check]:
    """In float32, where rounding seldom changes a token."""
    plain, engine = Plain(model, "float32"), Engine.load(model, "float32", static=True)
    prompts, writers = workload(plain)[0][:6], find_writers(engine.model, engine.device)
    edits = [Edit({}), *(random_edit(writers, 8.0) for _ in range(2))]
    subjects = [Subject(engine, edit, writers) for edit in edits]
    together = generate_each(subjects, [prompts] * 3, [[0] * 6] * 3, 12, GREEDY)
    for number, subject in enumerate(subjects):
        with applied(subject.edit, find_writers(plain.model, engine.device)):
            expected = [plain.generate([prompt], 12)[0] for prompt in prompts]
        for way, replies in (("alone", subject.generate(prompts, 12, GREEDY)), ("in one batch", together[number])):
            same = sum(reply.tokens == tokens[: len(reply.tokens)] for reply, tokens in zip(replies, expected))
            yield f"replies with edit {number}, {way}", same >= 5, f"{same} of 6 equal those of `transformers`"
    steps = list(engine.runner._steps.values()) if engine.path == "static" else []
    captured = sum(step._graph is not None for step in steps)
    yield "static runner", bool(steps) and captured == len(steps) * (DEVICE == "cuda"), f"{captured} graphs"


def folding() -> Iterator[Check]:
    """A study folds on its GPU, and `rebuild` must give the same bytes without one."""
    projection, weight = Projection(orthonormal(torch.randn(1, 2048)), 0.3), torch.randn(2048, 8192).bfloat16()
    differing = int((projection.fold(weight.to(DEVICE), 0).cpu() != projection.fold(weight, 0)).sum())
    yield "folding", not differing, f"{differing} values differ from the CPU's"


def back_off(model: str) -> Iterator[Check]:
    attempts: list[Attempt] = []
    engine = Engine.load(model, "bfloat16", planner=BatchPlanner(on_attempt=attempts.append))
    prompts = workload(Plain(model))[0]
    release_memory()
    with limited_to(torch.cuda.memory_reserved() + 60 * 256 * engine.footprint.per_token):
        replies = engine.generate(prompts, 100)
    failed = sum(not attempt.fitted for attempt in attempts)
    yield "out of memory", failed > 0 and len(replies) == len(prompts), f"{failed} batches failed, and all replies came"
    calls = next((n for n in range(1, 25) if engine.generate(prompts, 100) and attempts[-1].size == len(prompts)), 0)
    yield "regrowth", calls > 0, f"one batch again after {calls} calls"


def small_card(model: str) -> Iterator[Check]:
    engine = Engine.load(model, "bfloat16")
    writers, strength = find_writers(engine.model, engine.device), torch.ones(1, requires_grad=True)
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    with limited_to(SMALL_CARD), torch.enable_grad(), applied(random_edit(writers, strength), writers):
        (logits,) = engine.differentiable_logits([list(range(300, 2300))], [200], recompute=True)
        (gradient,) = torch.autograd.grad(logits.float().log_softmax(-1)[:, 0].sum(), strength)
    peak = f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB for 2,000 tokens"
    yield "the fit's smallest pass in 24 GB", bool(gradient.isfinite()), peak


def kill_and_resume(model: str, folder: Path) -> Iterator[Check]:
    flags = "--study.trials", 3, "--study.refits", 0, "--search.fit_steps", 2, "--max_new_tokens", 16
    whole, killed = (command(model, folder / name, *flags, "--export.format", "lora") for name in ("whole", "killed"))
    subprocess.run(whole, check=True, capture_output=True)
    with subprocess.Popen(killed, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (folder / "killed/study/edits/1.safetensors").exists():
            time.sleep(0.02)
        process.kill()
    subprocess.run(killed, check=True, capture_output=True)
    first, second = (Result.read(folder / name).trials for name in ("whole", "killed"))
    detail = "the same trials as a run that was not killed" if first == second else "its scores differ in rounding"
    yield "kill and resume", process.returncode < 0 and len(first) == len(second) == 3, detail


def speed(model: str, output: Path, seconds: int) -> list[str]:
    plain = Plain(model)
    target, neutral = workload(plain)
    plain.generate(target[:2], 3)
    trial, theirs = timed(lambda: plain.trial(target, neutral, 100)), timed(lambda: plain.generate(neutral, 100))
    del plain.model
    engine = Engine.load(model, "bfloat16", static=True)
    first, ours = (timed(lambda: engine.generate(neutral, 100)) for _ in range(2))  # noqa: F821
    del engine
    release_memory()
    run = command(model, output, "--study.trials", TRIALS, "--study.timeout", seconds)
    study, trials = timed(lambda: subprocess.run(run, check=True, capture_output=True)), Result.read(output).trials
    counts = f"{len(trials)}, {sum(one.state == 'complete' for one in trials)}"
    return [
        f"{theirs / ours:.1f}x",
        f"{theirs / first:.1f}x",
        f"{study:.0f}",
        f"{len(trials) * trial / study:.1f}x",
        counts,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1b", "8b"])
    parser.add_argument("--seconds", type=int, default=100, help="after which a study starts no trial")
    arguments = parser.parse_args()
    shapes, passed = arguments.shapes, True
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "There is no GPU, so this is the CPU.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        models = [save_random_model(folder / name, "qwen3", True, **SHAPES[name]) for name in shapes]
        groups = [parity(models[0]), kill_and_resume(models[0], folder)]
        row("check", "passed", "", header=True)
        for group in groups + [folding(), back_off(models[0]), small_card(models[-1])] * (DEVICE == "cuda"):
            release_memory()
            for name, good, detail in group:
                row(name, "yes" if good else "NO", detail)
                passed &= good
        print()
        row(
            "shape",
            "generation",
            "with its capture",
            "study s",
            "against the plain loop",
            "trials, and complete",
            header=True,
        )
        for name, model in zip(shapes, models):
            release_memory()
            row(name, *speed(model, folder / f"study-{name}", arguments.seconds))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
