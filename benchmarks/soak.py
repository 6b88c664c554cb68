"""Memory and time per trial over 2,000 trials of a tiny model: python -m benchmarks.soak"""

import logging
import tempfile
import time
from pathlib import Path

import deburr
from benchmarks.common import ROOT, SHAPES, row, save_random_model
from deburr.batching.memory import resident_bytes

TRIALS, WINDOW = 2000, 200


class Clock(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.ticks: list[tuple[float, int]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("Trial"):
            self.ticks.append((time.perf_counter(), resident_bytes()))


def main() -> None:
    clock, log = Clock(), logging.getLogger("deburr")
    log.addHandler(clock)
    log.setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_model(Path(folder) / "base", "qwen3", **SHAPES["tiny"] | {"vocab_size": 8000})
        settings = {
            "study.trials": TRIALS,
            "study.goal_rate": 0.4,
            "target.markers": ["re:w[0-9]*7w"],
            "search.fit_steps": 2,
            "target.remove": "behaviour",
            "decoding.temperature": 0,
        }
        deburr.run(
            deburr.Config.from_file(
                ROOT / "configs/quickstart.toml", settings, model=model, output=f"{folder}/out", max_new_tokens=6
            )
        )
    row("trials", "ms per trial, with sampler and storage", "resident GB", header=True)
    for end in (WINDOW + 100, TRIALS // 2, TRIALS):
        (start, _), (stop, memory) = clock.ticks[end - WINDOW - 1], clock.ticks[end - 1]
        row(f"{end - WINDOW} to {end}", f"{1000 * (stop - start) / WINDOW:.0f}", f"{memory / 1e9:.2f}")


if __name__ == "__main__":
    main()
