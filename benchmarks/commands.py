"""Every command and API call at its usual size and at ten times that: python -m benchmarks.commands

The model is tiny and random, so that deburr's own work is what is timed. The usual size is 100 prompts in each split,
200 trials, 300 replies to scan and 10 turns of a chat.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.common import SHAPES, WORKLOAD, lines, row, save_random_model, timed
from deburr import Config, Engine
from deburr.batching import BatchPlanner
from deburr.config import SPLITS

PROMPTS, TRIALS, REPLIES, TURNS = 100, 200, 300, 10
Timed = tuple[str, Callable[[], object]]


def write_study(folder: Path, model: str, factor: int) -> Path:
    """The reference study, with its prompts numbered to make more of them."""
    folder.mkdir()
    for name in (f"{kind}.{split}.txt" for kind in ("errands", "plain") for split in SPLITS):
        own = lines(WORKLOAD.with_name(name))
        prompts = (f"{number // len(own) + 1}. {own[number % len(own)]}\n" for number in range(PROMPTS * factor))
        (folder / name).write_text("".join(prompts))
    config = WORKLOAD.read_text().replace(Config.from_file(WORKLOAD).model, model)
    config = config.replace(f"trials = {TRIALS}", f"trials = {TRIALS * factor}")
    config = config.replace("[target]", '[decoding]\ntemperature = 0\n\n[target]\nremove = "behaviour"')
    (folder / "study.toml").write_text(f'output = "{folder / "out"}"\n{config}')
    return folder / "study.toml"


def deburr(*arguments: object, typed: str = "") -> None:
    command = [sys.executable, "-m", "deburr", *map(str, arguments)]
    done = subprocess.run(command, input=typed, text=True, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr)


def commands(config: Path, model: str, factor: int) -> Iterator[Timed]:
    folder, out, prompts = config.parent, config.with_name("out"), config.with_name("plain.fit.txt")
    for name, *arguments in (
        ("init", "quickstart", "--to", folder / "recipe"),
        ("check", config),
        ("run", config),
        ("run, once it is finished", config),
        ("status", out),
        ("report", out),
        ("compare", out, "--trial", 0),
        ("evaluate", config, "--candidate", out / "model"),
        *((f"export --format {kind}", out, "--to", folder / kind) for kind in ("merged", "lora", "gguf")),
        ("export --verify", out, "--to", folder / "verified"),
        ("rebuild", out / "model/deburr.json", "--to", folder / "rebuilt", "--model", model),
        ("generate", model, prompts),
        ("scan", model, prompts, "--replies", REPLIES * factor),
        ("bench", model, "--batch-size", 32 * factor),
    ):
        yield name, partial(deburr, *name.partition(",")[0].split(), *arguments)
    yield "chat", partial(deburr, "chat", out, "--max-new-tokens", 16, typed="Why?\n" * TURNS * factor)


def calls(config: Path, model: str) -> Iterator[Timed]:
    engine, prompts = Engine.load(model), lines(config.with_name("plain.fit.txt"))
    engine.generate(prompts[:2], 2, temperature=0.8)
    yield "Config.from_file", partial(Config.from_file, config)
    yield "Engine.generate", partial(engine.generate, prompts)
    yield "Engine.generate, sampled", partial(engine.generate, prompts, temperature=0.8)
    yield "Engine.generate, 4 beams", partial(engine.generate, prompts, beams=4)
    yield "Engine.logprobs", partial(engine.logprobs, prompts)
    yield "Engine.residuals", partial(engine.residuals, prompts)
    yield "BatchPlanner.map, 100 times the items", partial(BatchPlanner().map, list, prompts * 100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, help="keep the studies here")
    with tempfile.TemporaryDirectory() as scratch:
        folder = parser.parse_args().output or Path(scratch)
        model = save_random_model(folder / "base", "qwen3", apologising=True, **SHAPES["tiny"])
        configs = {factor: write_study(folder / str(factor), model, factor) for factor in (1, 10)}
        sides = ([*commands(config, model, factor), *calls(config, model)] for factor, config in configs.items())
        row("seconds", "usual", "ten times", "growth", header=True)
        for (name, usual), (_, large) in zip(*sides):
            seconds = timed(usual), timed(large)
            row(f"`{name}`", *(f"{one:.2f}" for one in seconds), f"{seconds[1] / seconds[0]:.1f}x")


if __name__ == "__main__":
    main()
