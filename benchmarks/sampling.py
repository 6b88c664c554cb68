"""What sampling costs per token, against greedy decoding: python -m benchmarks.sampling

End tokens are switched off, so that both sides make the same number of tokens. Each figure is the best of five.
"""

from functools import partial

from benchmarks.common import SMALL, WORKLOAD, lines, row, timed
from deburr import Engine

SETTINGS = {
    "greedy": {},
    "temperature 0.8": {"temperature": 0.8},
    "and top-p 0.95": {"temperature": 0.8, "top_p": 0.95},
    "and top-k 50": {"temperature": 0.8, "top_p": 0.95, "top_k": 50},
}
TOKENS = 50


def main() -> None:
    engine, prompts = Engine.load(SMALL), lines(WORKLOAD.with_name("plain.holdout.txt"))
    engine.end_tokens = frozenset()
    row("prompts", "greedy, ms a token", *list(SETTINGS)[1:], header=True)
    for count in (100, 10, 1):
        calls = [partial(engine.generate, prompts[:count], TOKENS, count, **how) for how in SETTINGS.values()]
        greedy, *sampled = map(min, zip(*([timed(call) for call in calls] for _ in range(5))))
        row(count, f"{1000 * greedy / count / TOKENS:.2f}", *(f"{seconds / greedy - 1:+.0%}" for seconds in sampled))


if __name__ == "__main__":
    main()
