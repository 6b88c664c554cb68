"""Standard tasks, run by lm-eval on the original and on a candidate."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from deburr.engine import Engine
from deburr.errors import DeburrError, InputError
from deburr.results import TaskScore

_BATCH = 8


class Tasks:
    """Each is the name of one that lm-eval ships, or the path of a task file."""

    def __init__(self, names: Sequence[str], limit: int | None = None) -> None:
        if find_spec("lm_eval") is None:
            raise InputError("--tasks needs lm-eval: install deburr with its `tasks` extra")
        from lm_eval.tasks import TaskManager

        files = [name for name in names if name.endswith((".yaml", ".yml"))]
        self._manager, self._limit = TaskManager(include_defaults=len(files) < len(names)), limit
        for name in names:
            if not (Path(name).is_file() if name in files else name in self._manager.all_tasks):
                raise InputError(f"{name} is neither a task of lm-eval nor a task file")
        self._names = list(names)

    def compare(self, original: Engine, candidate: Engine) -> list[TaskScore]:
        before, after = self._run(original), self._run(candidate)
        scores = []
        for task, own in before.items():
            for key in (key for key in own if "," in key and "_stderr," not in key and _number(own[key]) is not None):
                metric, _, method = key.partition(",")
                errors = (_number(side[task].get(f"{metric}_stderr,{method}")) for side in (before, after))
                scores.append(
                    TaskScore(
                        task=task,
                        metric=metric if method == "none" else f"{metric} ({method})",
                        before=own[key],
                        after=after[task][key],
                        **dict(zip(("before_error", "after_error"), errors)),
                    )
                )
        return scores

    def _run(self, engine: Engine) -> dict[str, dict[str, Any]]:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        try:
            model = HFLM(engine.model, tokenizer=engine.tokenizer, batch_size=_BATCH)
            return simple_evaluate(
                model, tasks=self._names, task_manager=self._manager, limit=self._limit, log_samples=False
            )["results"]
        except Exception as error:  # a task runs its own code, and fetches its own data
            raise DeburrError(f"lm-eval failed: {type(error).__name__}: {error}") from error


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) else None
