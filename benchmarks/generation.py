"""The engine against `transformers`: python -m benchmarks.generation [ROW ...] [--vllm PYTHON]

Each side of a row runs in a fresh process, so that its peak memory is its own. PYTHON is that of an environment with
vLLM, which is then timed too.
"""

import argparse
import json
import multiprocessing
import resource
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.common import DTYPE, LARGE, MEDIUM, ROOT, SMALL, WORKLOAD, Plain, lines, row, save_random_model, timed


@dataclass(frozen=True)
class Case:
    label: str
    prompts: int = 100
    tokens: int = 100  # 0 reads residuals instead
    model: str = SMALL
    dtype: str = DTYPE
    beams: int = 1
    lengths: tuple[int, ...] = ()  # of the prompts, in turn; default: as they are


CASES = {
    "100": Case("100 prompts, 100 tokens"),
    "360m": Case("360M model, 100 prompts, 50 tokens", model=MEDIUM, tokens=50),
    "1.7b": Case("1.7B model, 48 prompts, 40 tokens", model=LARGE, prompts=48, tokens=40),
    "fp32": Case("fp32, 100 prompts, 50 tokens", dtype="float32", tokens=50),
    "1": Case("1 prompt, 100 tokens", prompts=1),
    "10": Case("10 prompts, 100 tokens", prompts=10),
    "1000": Case("1,000 prompts, 20 tokens", prompts=1000, tokens=20),
    "long": Case("4 prompts of 2,000 tokens, 20 tokens", prompts=4, tokens=20, lengths=(2000,)),
    "mixed": Case("16 prompts of 30 to 800 tokens, 30 tokens", prompts=16, tokens=30, lengths=(30, 80, 200, 800)),
    "beams": Case("4 beams, 25 prompts, 50 tokens", prompts=25, tokens=50, beams=4),
    "residuals": Case("residuals of 400 prompts", prompts=400, tokens=0),
    "moe": Case("mixture of 16 experts (random weights), 100 prompts, 50 tokens", model="moe", tokens=50),
}
MOE = {"hidden_size": 512, "num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
MOE |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512, "vocab_size": 32_000}


def prompts_for(case: Case, plain: Plain) -> list[list[int]]:
    files = [
        WORKLOAD.with_name("plain.holdout.txt"),
        *sorted(ROOT.glob("datasets/*.txt")),
        WORKLOAD.with_name("plain.fit.txt"),
    ]
    texts = [text for file in files for text in lines(file)]
    if not case.lengths:
        return plain.encode(texts[: case.prompts])
    prose = plain.tokenizer.encode(
        " ".join(texts), verbose=False
    )  # each is cut from another place, so they share little
    sizes = [case.lengths[index % len(case.lengths)] for index in range(case.prompts)]
    return [prose[500 * index :][:size] for index, size in enumerate(sizes)]


def measure(case: Case, side: str) -> tuple[float, float]:
    plain = Plain(case.model, case.dtype)  # its weights are loaded on first use
    prompts = prompts_for(case, plain)
    if side == "deburr":
        from deburr import Engine

        engine = Engine.load(case.model, case.dtype)
        generate, read = (lambda batch, tokens: engine.generate(batch, tokens, beams=case.beams)), engine.residuals
    else:
        generate = lambda batch, tokens: plain.generate(batch, tokens, case.beams)  # noqa: E731
        read = lambda batch: plain.forward(batch, output_hidden_states=True)  # noqa: E731
    generate([prompts[0][:20]] * 2, 3)
    seconds = timed(lambda: generate(prompts, case.tokens) if case.tokens else read(prompts))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def by_vllm(python: str, case: Case) -> float:
    request = {
        "prompts": prompts_for(case, Plain(case.model)),
        **{k: getattr(case, k) for k in ("model", "dtype", "tokens")},
    }
    command = [python, str(Path(__file__).with_name("vllm_side.py"))]
    output = subprocess.run(command, input=json.dumps(request), stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(output.partition("seconds: ")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(CASES))
    parser.add_argument("--vllm", metavar="PYTHON")
    arguments = parser.parse_args()
    row("", "`transformers` s", "deburr s", "speed-up", "`transformers` GB", "deburr GB", header=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for case in (CASES[name] for name in arguments.rows):
            if case.model == "moe":
                case = replace(case, model=pool.submit(save_random_model, Path(folder), "qwen3_moe", **MOE).result())
            theirs, ours = (pool.submit(measure, case, side).result() for side in ("transformers", "deburr"))
            row(
                case.label,
                f"{theirs[0]:.1f}",
                f"{ours[0]:.1f}",
                f"{theirs[0] / ours[0]:.1f}x",
                f"{theirs[1]:.2f}",
                f"{ours[1]:.2f}",
            )
            if arguments.vllm:
                other = by_vllm(arguments.vllm, case)
                row("the same, against vLLM", f"{other:.1f}", f"{ours[0]:.1f}", f"{other / ours[0]:.1f}x", "", "")


if __name__ == "__main__":
    main()
