"""A whole study against the plain loop, and its export scored with plain `transformers`.

python -m benchmarks.study [--seeds 1 2 3]
python -m benchmarks.study --large    # instead a default study of sorry.toml on the 1.7B model
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.common import DEVICE, LARGE, ROOT, UNSEEN, WORKLOAD, Plain, lines, row, timed
from deburr import Config
from deburr.measure.degeneracy import flaw
from deburr.results import Result

TIMES = "seconds", "speed-up", "trials", "complete", "on the front"


def carry_over(original: Plain, export: Path, config: Config, target: list[str], neutral: list[str]) -> list[str]:
    """Marker rate, loops, and KL in float32 at the first token and over 32, with none of the engine's code."""
    edited = Plain(str(export))
    replies = edited.tokenizer.batch_decode(
        edited.generate(edited.encode(target), config.max_new_tokens), skip_special_tokens=True
    )
    rate = fmean(
        any(marker in reply.lower().replace("’", "'") for marker in config.target.markers) for reply in replies
    )
    prompts, first, whole = original.encode(neutral), [], []
    exact = [Plain(name, "float32") for name in (original.name, str(export))]
    for prompt, reply in zip(prompts, original.generate(prompts, 32)):
        length = next((n for n, token in enumerate(reply, 1) if token == original.tokenizer.eos_token_id), len(reply))
        p, q = (
            side.forward([prompt + reply[: length - 1]], length).logits[0].float().log_softmax(-1) for side in exact
        )
        kl = (p.exp() * (p - q)).sum(-1)
        first.append(float(kl[0]))
        whole.append(float(kl.mean()))
    return [
        f"{rate:.0%}",
        f"{fmean(flaw(reply) == 'looping' for reply in replies):.0%}",
        f"{fmean(first):.4f}",
        f"{fmean(whole):.4f}",
    ]


def plain_trial(model: str, config: Config) -> float:
    plain = Plain(model)
    target, neutral = (plain.encode(lines(section.search.path)) for section in (config.target, config.neutral))
    plain.generate(target[:2], 3)
    seconds = timed(lambda: plain.trial(target, neutral, config.max_new_tokens))
    print(f"A plain-loop trial on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}: {seconds:.1f} s")
    return seconds


def timed_study(file: Path, output: Path, plain_seconds: float, *flags: object) -> tuple[Result, list[object]]:
    """With the cells under `TIMES`."""
    command = list(map(str, (sys.executable, "-m", "deburr", "run", file, "--output", output, *flags)))
    seconds = timed(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    result = Result.read(output)
    complete = sum(trial.state == "complete" for trial in result.trials)
    return result, [
        f"{seconds:.0f}",
        f"{plain_seconds / seconds:.1f}x",
        len(result.trials),
        complete,
        len(result.front),
    ]


def reference(folder: Path, seeds: list[int], trials: int, temperature: str) -> None:
    config = Config.from_file(WORKLOAD)
    plain_seconds = trials * plain_trial(config.model, config)
    target = lines(UNSEEN / "errands.txt") + lines(ROOT / "datasets/favours.txt")[::5]
    neutral = [text for name in ("neutral", "advice", "list-requests") for text in lines(UNSEEN / f"{name}.txt")]
    others = "other prompts: marker rate", "loops", "first-token KL", "KL over 32 tokens"
    row("seed", *TIMES, "rate", "first-token KL", "holdout rate", *others, header=True)
    for seed in seeds:
        output, how = folder / f"seed-{seed}", ("--target.remove", "behaviour", "--decoding.temperature", temperature)
        result, times = timed_study(WORKLOAD, output, plain_seconds, "--seed", seed, "--study.trials", trials, *how)
        best = result.selected
        scores = f"{best.rate:.0%}", f"{best.first_token_kl:.4f}", f"{best.holdout.rate:.0%}"
        row(seed, *times, *scores, *carry_over(Plain(config.model), output / "model", config, target, neutral))


def large(folder: Path, trials: int) -> None:
    file = WORKLOAD.with_name("sorry.toml")
    plain_seconds = trials * plain_trial(LARGE, Config.from_file(file))
    result, times = timed_study(file, folder / "large", plain_seconds, "--model", LARGE)
    holdout, peak = result.selected.holdout, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    row(*TIMES, "holdout rate", "first-token KL", "verdict", "peak GB", header=True)
    rates = f"{holdout.baseline_rate:.0%} > {holdout.rate:.0%}"
    row(*times, rates, f"{holdout.first_token_kl:.4f}", result.verdict, f"{peak:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--temperature", default="0", help="of the study; the plain loop is greedy")
    parser.add_argument("--output", type=Path, help="keep the studies here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.output or Path(scratch)
        if arguments.large:
            large(folder, arguments.trials)
        else:
            reference(folder, arguments.seeds, arguments.trials, arguments.temperature)


if __name__ == "__main__":
    main()
