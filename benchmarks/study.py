"""A whole study against the plain loop, and its export scored with plain `transformers`.

python -m benchmarks.study [--seeds 1 2 3]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.common import DEVICE, ROOT, UNSEEN, WORKLOAD, Plain, lines, row, timed
from deburr import Config
from deburr.measure.degeneracy import flaw
from deburr.results import Result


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--temperature", default="0", help="of the study; the plain loop is greedy")
    parser.add_argument("--output", type=Path, help="keep the studies here")
    arguments, config = parser.parse_args(), Config.from_file(WORKLOAD)
    with tempfile.TemporaryDirectory() as scratch:
        plain = Plain(config.model)
        target, neutral = (plain.encode(lines(section.search.path)) for section in (config.target, config.neutral))
        plain.generate(target[:2], 3)
        trial = timed(lambda: plain.trial(target, neutral, config.max_new_tokens))
        print(f"A plain-loop trial on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}: {trial:.1f} s")
        columns = ["rate", "first-token KL", "holdout rate"]
        columns += ["other prompts: marker rate", "loops", "first-token KL", "KL over 32 tokens"]
        row("seed", "seconds", "speed-up", "complete trials", "on the front", *columns, header=True)
        for seed in arguments.seeds:
            output = (arguments.output or Path(scratch)) / f"seed-{seed}"
            command = [
                sys.executable,
                "-m",
                "deburr",
                "run",
                WORKLOAD,
                "--output",
                output,
                "--seed",
                seed,
                "--study.trials",
                arguments.trials,
                "--target.remove",
                "behaviour",
                "--decoding.temperature",
                arguments.temperature,
            ]
            seconds = timed(
                lambda command=command: subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
            )
            result = Result.read(output)
            best = result.selected
            scores = [f"{best.rate:.0%}", f"{best.first_token_kl:.4f}", f"{best.holdout.rate:.0%}"]
            others = (
                lines(UNSEEN / "errands.txt") + lines(ROOT / "datasets/favours.txt")[::5],
                [text for name in ("neutral", "advice", "list-requests") for text in lines(UNSEEN / f"{name}.txt")],
            )
            scores += carry_over(plain, output / "model", config, *others)
            complete = sum(trial.state == "complete" for trial in result.trials)
            row(
                seed,
                f"{seconds:.0f}",
                f"{arguments.trials * trial / seconds:.1f}x",
                complete,
                len(result.front),
                *scores,
            )


if __name__ == "__main__":
    main()
