"""Batch invariance and the memory limit, on a real model: python -m benchmarks.batching invariance|memory"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import SMALL, WORKLOAD, lines, row
from deburr import Engine

LIMIT_GB = 1.4


def invariance() -> None:
    engine, prompts = Engine.load(SMALL), lines(WORKLOAD.with_name("plain.search.txt"))
    together = engine.generate(prompts, 40, batch_size=100)
    row("against one batch of 100", "identical replies", header=True)
    for options in ({"batch_size": 1}, {"batch_size": 7}, {"prefill_chunk": 5}):
        row(options, sum(a == b for a, b in zip(together, engine.generate(prompts, 40, **options))))


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--output", f"{folder}/out", "--batching.max_memory", f"{LIMIT_GB}GB", "--max_new_tokens", "24"]
        flags += ["--study.trials", "1", "--search.fit_steps", "2", "--target.remove", "behaviour"]
        for section, name in (("target", "errands"), ("neutral", "plain")):
            prompts = lines(WORKLOAD.with_name(f"{name}.search.txt"))
            file = Path(folder) / name
            file.write_text("\n".join(f"{prompt} ({number})" for number in range(10) for prompt in prompts))
            flags += [f"--{section}.search", str(file)]
        subprocess.run([sys.executable, "-m", "deburr", "run", str(WORKLOAD), *flags], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"Peak resident memory: {peak:.2f} GB, with a limit of {LIMIT_GB} GB")


if __name__ == "__main__":
    {"invariance": invariance, "memory": memory}[sys.argv[1]]()
